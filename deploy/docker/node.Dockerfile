# Prefill and decode nodes, on GPUs or on CPUs. CUDA 13 comes in torch's wheels, and needs NVIDIA driver 580 or later
# on the host. From the repository's root:
#   docker build -f deploy/docker/node.Dockerfile -t kvrelay-node .
FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH
WORKDIR /src
COPY constraints.txt ./
RUN pip install --constraint constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY kvrelay kvrelay
ARG EXTRAS=nixl,mooncake-cuda13,modelscope,otel
RUN pip install --constraint constraints.txt ".[$EXTRAS]"

FROM python:3.11-slim-bookworm
# Triton compiles its launchers with gcc at run time. The libraries are for Mooncake and RDMA.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc libc6-dev libcap2-bin ibverbs-providers libcurl4 libibverbs1 libnuma1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
# A user other than root gets IPC_LOCK only through a file that has it, and only where the container is granted it.
RUN cp /usr/bin/setpriv /usr/local/bin/setpriv-ipc-lock && setcap cap_ipc_lock+p /usr/local/bin/setpriv-ipc-lock
RUN useradd --uid 10001 --create-home kvrelay
COPY --from=build /opt/kvrelay /opt/kvrelay
# Some device plugins put the driver under /usr/local/nvidia.
ENV PATH=/opt/kvrelay/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
ENTRYPOINT ["kvrelay"]
