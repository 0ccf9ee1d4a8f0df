# Any CUDA or PyTorch image, with Braid switched on:
#   docker build -f docker/application.Dockerfile --build-arg BASE=YOUR_IMAGE -t YOUR_IMAGE-braid docker
ARG BASE
ARG RUNTIME=braid-runtime
FROM ${RUNTIME} AS braid

FROM ${BASE}
COPY --from=braid /opt/braid /opt/braid
ENV PATH=/opt/braid/bin:${PATH} \
    NCCL_NET=Braid \
    NCCL_NET_PLUGIN=/opt/braid/lib/libnccl-net-braid.so \
    NCCL_RMA_PLUGIN=/opt/braid/lib/libnccl-rma-braid.so
