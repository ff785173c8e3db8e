# Keeps only the runs that failed, or that were not evaluated in time. Every other trace is dropped, with or without
# an agent in it. It needs `annotate`: a marker may come after the sampler has dropped its trace.
# Add a `probabilistic` policy to keep a share of the others. The sampler holds each trace in memory for five seconds,
# and a Collector that is killed loses those.
#
#   agents → Collector → trajeval → Collector (tail sampling) → backend
#
#   trajeval serve --grpc 127.0.0.1:14317 --http 127.0.0.1:14318 --forward http://127.0.0.1:4319 --delivery annotate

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
  tail_sampling:
    decision_wait: 5s # the receiver sends a trace all at once
    block_on_overflow: true
    decision_cache: # a late span follows its trace
      sampled_cache_size: 500000
      non_sampled_cache_size: 500000
    policies:
      - name: failed-runs
        type: string_attribute
        string_attribute:
          key: trajeval.outcome
          values: [fail, not_evaluated]
      - name: unjudged-runs # released at max_hold_seconds, so they may yet fail
        type: and
        and:
          and_sub_policy:
            - name: has-an-agent
              type: ottl_condition
              ottl_condition:
                error_mode: ignore
                span:
                  - span.attributes["gen_ai.operation.name"] != nil
                  - span.attributes["gen_ai.request.model"] != nil
                  - span.attributes["gen_ai.tool.name"] != nil
                  - span.attributes["openinference.span.kind"] != nil
                  - span.attributes["traceloop.span.kind"] != nil
                  - span.attributes["ai.operationId"] != nil
            - name: has-no-verdict
              type: not
              not:
                not_sub_policy:
                  name: has-a-verdict
                  type: string_attribute
                  string_attribute:
                    key: trajeval.outcome
                    values: [pass, no_findings]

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
  otlp_grpc/backend:
    endpoint: ${env:BACKEND_ENDPOINT:-127.0.0.1:24317}
    tls:
      insecure: true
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
      exporters: [otlp_grpc/trajeval]
    traces/evaluated:
      receivers: [otlp/evaluated]
      processors: [memory_limiter, tail_sampling]
      exporters: [otlp_grpc/backend]
    logs: # some instrumentations send the messages as log events
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/trajeval]
