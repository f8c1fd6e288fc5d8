# docker build -t expertd .                  for NVIDIA cards
# docker build -t expertd --target cpu .     or --target vulkan
# docker build --target wheels --output dist/wheels .      only the wheels, which the images install
ARG BASE=ubuntu:24.04
# What its compiler makes runs on Ubuntu 22.04 too.
ARG BUILDER=debian:12
# What the host's driver must support. 12.4 is driver 550, the first that reads ggml's compressed kernels.
ARG DRIVER_CUDA=12.4
ARG CUDA_IMAGE=nvidia/cuda:12.9.1-devel-ubuntu24.04

FROM ${CUDA_IMAGE} AS cuda-toolkit

FROM ${BASE} AS vulkan-toolkit
RUN apt-get update && apt-get install -y --no-install-recommends glslc libvulkan-dev spirv-headers

# The build folders are in a cache mount, so only what has changed is compiled again.
FROM ${BUILDER} AS source
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates ccache cmake g++ libvulkan-dev make patch python3-venv spirv-headers
WORKDIR /src
COPY . .
ARG EXPERTD_CMAKE_ARGS
ARG EXPERTD_VERSION

FROM source AS build-cpu
RUN --mount=type=cache,target=/root/.cache make wheels BACKENDS=cpu

# Debian 12's glslc and headers know no matrix cores. Ubuntu's glslc runs here on Ubuntu's own libraries.
FROM build-cpu AS build-vulkan
RUN --mount=type=cache,target=/root/.cache --mount=from=vulkan-toolkit,source=/usr,target=/newer \
    cp -r /newer/include/vulkan /newer/include/vk_video /newer/include/spirv /usr/include \
    && lib=/newer/lib/x86_64-linux-gnu \
    && printf '#!/bin/sh\nexec %s/ld-linux-x86-64.so.2 --library-path %s /newer/bin/glslc "$@"\n' $lib $lib >/usr/bin/glslc \
    && chmod +x /usr/bin/glslc \
    && make wheels BACKENDS=vulkan

FROM build-cpu AS build-cuda
RUN --mount=type=cache,target=/root/.cache \
    --mount=from=cuda-toolkit,source=/usr/local/cuda-12.9,target=/usr/local/cuda \
    PATH=/usr/local/cuda/bin:$PATH make wheels BACKENDS=cuda

# To install wheels that you already have, put them in a stage's place: --build-context wheels-cuda=dist/wheels
FROM scratch AS wheels-cpu
COPY --from=build-cpu /src/dist/wheels /

FROM scratch AS wheels-vulkan
COPY --from=build-vulkan /src/dist/wheels /

FROM scratch AS wheels-cuda
COPY --from=build-cuda /src/dist/wheels /

FROM wheels-cuda AS wheels
COPY --from=wheels-vulkan / /

FROM ${BASE} AS installer
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && python3 -m venv /opt/expertd
COPY constraints.txt /
ENV PATH=/opt/expertd/bin:$PATH \
    PIP_CONSTRAINT=/constraints.txt PIP_FIND_LINKS=/wheels PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:

FROM installer AS installed-cpu
RUN --mount=from=wheels-cpu,target=/wheels pip install /wheels/expertd-*.whl && pip uninstall -y pip

FROM installer AS installed-vulkan
RUN --mount=from=wheels-vulkan,target=/wheels pip install /wheels/expertd-*.whl /wheels/expertd_vulkan-*.whl \
    && pip uninstall -y pip

FROM installer AS installed-cuda
RUN --mount=from=wheels-cuda,target=/wheels pip install /wheels/expertd-*.whl /wheels/expertd_cuda-*.whl \
    && pip uninstall -y pip

FROM ${BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 expertd && useradd --uid 10001 --gid 10001 --home-dir /state expertd \
    && install -d -o expertd -g expertd /models /state
# On this address, a server that is given no API key makes one in /state/api.key.
ENV PATH=/opt/expertd/bin:$PATH \
    EXPERTD_HOST=0.0.0.0 \
    EXPERTD_PORT=8080 \
    EXPERTD_STATE_DIR=/state \
    XDG_CACHE_HOME=/models
# A number, so that Kubernetes can see that it is not root.
USER 10001:10001
WORKDIR /models
VOLUME /models /state
EXPOSE 8080
# The first start may download tens of gigabytes.
HEALTHCHECK --start-period=2h CMD curl -fsS --noproxy '*' "http://127.0.0.1:$EXPERTD_PORT/health"
ENTRYPOINT ["expertd"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=installed-cpu /opt/expertd /opt/expertd

FROM runtime AS vulkan
USER root
RUN apt-get update && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001
COPY --from=installed-vulkan /opt/expertd /opt/expertd

FROM runtime AS cuda
ARG DRIVER_CUDA
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=${DRIVER_CUDA}"
COPY --from=installed-cuda /opt/expertd /opt/expertd
