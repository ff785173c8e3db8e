# Jaeger v2 with its traces in memory, to try the Collector configurations against: jaeger --config THIS_FILE
# It leaves 4317, 4318 and 8888 to the Collector.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:JAEGER_OTLP:-127.0.0.1:24317}
        max_recv_msg_size_mib: 64

exporters:
  jaeger_storage_exporter:
    trace_storage: memory

extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: 100000
  jaeger_query:
    storage:
      traces: memory
    http:
      endpoint: ${env:JAEGER_UI:-127.0.0.1:16686}
    grpc:
      endpoint: ${env:JAEGER_QUERY_GRPC:-127.0.0.1:16685}
    enable_tracing: false # or it sends spans of its own queries to port 4317

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
