# The receiver. It listens beyond loopback, so it will not start until it is given tokens or TLS:
#
#   docker run -p 4317:4317 -v trajeval:/data -e TRAJEVAL_TOKENS -e TRAJEVAL_FORWARD=http://jaeger:4317 IMAGE

FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY otel_trajeval otel_trajeval
RUN python -m venv /opt/trajeval \
    && /opt/trajeval/bin/pip install --no-cache-dir --constraint constraints.txt '.[encryption]'

FROM python:3.13-slim
RUN useradd --uid 10001 --no-create-home trajeval && install --directory --owner trajeval /data
COPY --from=build /opt/trajeval /opt/trajeval
ENV PATH=/opt/trajeval/bin:$PATH
ENV TRAJEVAL_GRPC=0.0.0.0:4317
ENV TRAJEVAL_HTTP=0.0.0.0:4318
ENV TRAJEVAL_DATA_DIR=/data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 4317 4318
ENTRYPOINT ["trajeval"]
CMD ["serve"]
