# Grafana Tempo. Spans reach it at once, in time for the metrics that it generates from them. Verdicts come back
# through a second port, so that only the Collector knows Tempo's address and tenant.
# TraceQL queries are in docs/operations.md.
#
#   agents → Collector → Tempo
#              ↓   ↑
#             trajeval
#
#   trajeval serve --grpc 127.0.0.1:14317 --http 127.0.0.1:14318 --forward http://127.0.0.1:4319 --emit verdicts

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC:-127.0.0.1:4317}
        max_recv_msg_size_mib: 64 # agents' spans are large, and the default is 4
      http:
        endpoint: ${env:COLLECTOR_HTTP:-127.0.0.1:4318}
        max_request_body_size: 67108864
  otlp/evaluated:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_RETURN:-127.0.0.1:4319}
        max_recv_msg_size_mib: 64

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024

exporters:
  otlp_grpc/trajeval:
    endpoint: ${env:RECEIVER_ENDPOINT:-127.0.0.1:14317}
    tls:
      insecure: true
    headers:
      authorization: Bearer ${env:RECEIVER_TOKEN:-unset}
    timeout: 30s
    retry_on_failure:
      initial_interval: 1s
      max_interval: 5s # within root_grace_seconds, so that a retried span is not later than its trace
      max_elapsed_time: 0s # never give up
    sending_queue:
      storage: file_storage
      queue_size: 10000
  otlp_grpc/tempo:
    endpoint: ${env:BACKEND_ENDPOINT:-127.0.0.1:24317}
    tls:
      insecure: true
    headers:
      x-scope-orgid: "${env:TEMPO_TENANT:-single-tenant}"
    retry_on_failure:
      max_elapsed_time: 0s
    sending_queue:
      storage: file_storage
      queue_size: 10000
      batch:
        sizer: bytes
        min_size: 1000000
        max_size: 4000000 # gRPC servers take 4 MiB unless told otherwise

extensions:
  file_storage:
    directory: ${env:COLLECTOR_DATA_DIR:-otelcol-data}
    create_directory: true

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/tempo, otlp_grpc/trajeval]
    traces/verdicts:
      receivers: [otlp/evaluated]
      processors: [memory_limiter]
      exporters: [otlp_grpc/tempo]
    logs: # some instrumentations send the messages as log events
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/trajeval]
