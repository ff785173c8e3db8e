# The Collector, the receiver and Jaeger, as in collector_config/inline.yaml: docker compose up --build
# Agents send to localhost:4317 or 4318, and Jaeger is at http://localhost:16686.

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config, /etc/otelcol/inline.yaml]
    environment:
      COLLECTOR_GRPC: 0.0.0.0:4317
      COLLECTOR_HTTP: 0.0.0.0:4318
      COLLECTOR_DATA_DIR: /data
      RECEIVER_ENDPOINT: trajeval:4317
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    volumes:
      - ./collector_config/inline.yaml:/etc/otelcol/inline.yaml:ro
      - collector:/data
    user: "0" # a new volume is root's, and this image has no shell with which to change that
    depends_on: [trajeval]

  trajeval:
    build: .
    environment:
      TRAJEVAL_INSECURE: "true" # its ports are not published: only the other two services reach them
      TRAJEVAL_FORWARD: http://jaeger:4317
      TRAJEVAL_POLICY: /etc/trajeval/policy.yaml
      # These two are passed on from your shell, where they are set.
      TRAJEVAL_JUDGE:
      ANTHROPIC_API_KEY:
    volumes:
      - ./examples/policies/refund.yaml:/etc/trajeval/policy.yaml:ro
      - trajeval:/data
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:4318/healthz')"]
      interval: 10s
    stop_grace_period: 35s # it drains for up to shutdown_seconds, and Docker would kill it after 10
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /etc/jaeger/in-memory.yaml]
    environment:
      JAEGER_OTLP: 0.0.0.0:4317
      JAEGER_UI: 0.0.0.0:16686
    ports:
      - 127.0.0.1:16686:16686
      - 127.0.0.1:24317:4317 # so that Jaeger is of use alone, as in docs/guides/getting-started.md
    volumes:
      - ./collector_config/jaeger/in-memory.yaml:/etc/jaeger/in-memory.yaml:ro

volumes:
  collector:
  trajeval:
