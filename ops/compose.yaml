# Valkey, Jaeger and two workers on one machine. See docs/operations.md.
#
#   export STOKER_SECRET=$(openssl rand -hex 32) QUEUE_PASSWORD=$(openssl rand -hex 16)
#   docker compose -f ops/compose.yaml up --build
name: stoker

services:
  queue:
    image: valkey/valkey:9.0
    # All that it holds can be made again, so it saves nothing and drops old entries when it is full.
    command:
      - valkey-server
      - --save
      - ""
      - --maxmemory
      - 2gb
      - --maxmemory-policy
      - volatile-lru
      - --requirepass
      - ${QUEUE_PASSWORD:?set it to the output of openssl rand -hex 16}
    environment:
      REDISCLI_AUTH: ${QUEUE_PASSWORD}
    healthcheck:
      test: [CMD-SHELL, valkey-cli ping | grep -q PONG]
      interval: 2s
    ports:
      - ${LISTEN:-127.0.0.1}:6379:6379
    restart: unless-stopped

  jaeger:
    image: jaegertracing/all-in-one:1.76.0
    environment:
      COLLECTOR_OTLP_HTTP_HOST_PORT: :4318
    ports:
      - ${LISTEN:-127.0.0.1}:4318:4318
      - ${LISTEN:-127.0.0.1}:16686:16686
    restart: unless-stopped

  worker:
    build:
      context: ..
      dockerfile: ops/Dockerfile
    environment:
      STOKER_QUEUE_URL: redis://:${QUEUE_PASSWORD}@queue:6379
      STOKER_SECRET: ${STOKER_SECRET:?set it to the output of openssl rand -hex 32}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
      # Jaeger takes no metrics.
      OTEL_METRICS_EXPORTER: none
    depends_on:
      queue:
        condition: service_healthy
    deploy:
      replicas: 2
    init: true
    read_only: true
    tmpfs: [/tmp]
    # Longer than build_timeout, so that a worker can finish its job.
    stop_grace_period: 130s
    restart: unless-stopped
