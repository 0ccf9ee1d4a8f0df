# The tools that `cargo xtask dist` needs. From the checkout:
#   docker build -f docker/build.Dockerfile -t braid-build docker
#   docker run --rm -v "$PWD:/src" braid-build
ARG BASE=docker.io/library/rust:1.94-bookworm
FROM ${BASE}
ARG TARGETS="x86_64-unknown-linux-gnu aarch64-unknown-linux-gnu"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-pip rpm \
    && rm -rf /var/lib/apt/lists/* \
    && rustup target add ${TARGETS}
WORKDIR /src
CMD ["cargo", "xtask", "dist"]
