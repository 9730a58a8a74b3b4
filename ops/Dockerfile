# The worker image: the stoker program, a C compiler and NVRTC, with neither Python nor torch.
# From the repository's root: docker build -f ops/Dockerfile -t stoker-worker:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p stoker-cli --features tls

# A worker serves the trainers whose torch has the same major version of CUDA.
FROM python:3.13-slim-bookworm AS nvrtc
RUN pip install --no-cache-dir --no-deps --target /wheel nvidia-cuda-nvrtc==13.2.86

FROM debian:bookworm-slim
# Debian keeps only the newest version of each package, so pinning one would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=nvrtc /wheel/nvidia/cu13/lib/ /usr/local/lib/
RUN ldconfig
COPY --from=build /source/target/release/stoker /usr/local/bin/stoker
USER 65534:65534
ENTRYPOINT ["stoker"]
CMD ["worker"]
