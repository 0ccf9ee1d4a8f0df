# /opt/braid and nothing else, to copy into other images. After `cargo xtask dist`:
#   docker build -f docker/runtime.Dockerfile -t braid-runtime target/dist
ARG BASE=docker.io/library/debian:bookworm-slim
FROM ${BASE} AS unpacked
COPY braid-*-linux.tar.gz /tmp/
RUN mkdir /opt/braid && tar -xf /tmp/braid-*-"$(uname -m)"-linux.tar.gz -C /opt/braid --strip-components=1

FROM scratch
COPY --from=unpacked /opt/braid /opt/braid
