# Several receivers in line. The spans and logs of one trace all go to the same receiver.
#
#                       ┌→ trajeval ─┐
#   agents → Collector ─┼→ trajeval ─┼→ backend
#                       └→ trajeval ─┘
#
# Each has ports and a folder of its own:
#
#   trajeval serve --grpc 127.0.0.1:14317 --http 127.0.0.1:14318 --forward http://127.0.0.1:24317 --data-dir data-1

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC:-127.0.0.1:4317}
        max_recv_msg_size_mib: 64 # agents' spans are large, and the default is 4
      http:
        endpoint: ${env:COLLECTOR_HTTP:-127.0.0.1:4318}
        max_request_body_size: 67108864

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024
  # `routing_key: traceID` hashes a span's id as bytes and a log record's as text, which sends them to different
  # receivers. An attribute hashes alike in both. If no agent sends messages as logs, that key alone will do.
  transform/routing:
    trace_statements:
      - set(span.attributes["routing.trace_id"], span.trace_id.string)
    log_statements:
      - set(log.attributes["routing.trace_id"], log.trace_id.string)

exporters:
  load_balancing:
    routing_key: attributes
    routing_attributes: [routing.trace_id]
    resolver:
      static:
        hostnames: ${env:RECEIVER_ENDPOINTS:-[127.0.0.1:14317, 127.0.0.1:14327, 127.0.0.1:14337]}
    # The queue and the retries stand before the routing, so what waits for a receiver that is then taken off the
    # list goes to another. A queue for each receiver would be in memory, and be lost with its place on the list.
    retry_on_failure:
      enabled: true
      initial_interval: 1s
      max_interval: 5s # within root_grace_seconds, so that a retried span is not later than its trace
      max_elapsed_time: 0s # never give up
    sending_queue:
      storage: file_storage
      queue_size: 10000
    timeout: 30s
    protocol:
      otlp:
        tls:
          insecure: true
        headers:
          authorization: Bearer ${env:RECEIVER_TOKEN:-unset}
        timeout: 30s
        retry_on_failure:
          enabled: false
        sending_queue:
          enabled: false

extensions:
  file_storage:
    directory: ${env:COLLECTOR_DATA_DIR:-otelcol-data}
    create_directory: true

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, transform/routing]
      exporters: [load_balancing]
    logs: # some instrumentations send the messages as log events
      receivers: [otlp]
      processors: [memory_limiter, transform/routing]
      exporters: [load_balancing]
