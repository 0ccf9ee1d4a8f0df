# An init container for Kubernetes, which copies Braid into the volume at /braid:
#   docker build -f docker/init.Dockerfile -t braid-init docker
ARG BASE=docker.io/library/debian:bookworm-slim
ARG RUNTIME=braid-runtime
FROM ${RUNTIME} AS braid

FROM ${BASE}
COPY --from=braid /opt/braid /opt/braid
USER 65534:65534
# A pod that restarts runs this again, perhaps while the old files are still mapped.
CMD ["cp", "-R", "--remove-destination", "/opt/braid/bin", "/opt/braid/lib", "/braid/"]
