# docker build -t expertd .                  for NVIDIA cards
# docker build -t expertd --target cpu .     or --target vulkan
ARG BASE=ubuntu:24.04
ARG CUDA=12.9
# What the host's driver must support. 12.4 is driver 550, the first that reads ggml's compressed kernels.
ARG DRIVER_CUDA=12.4
ARG CUDA_IMAGE=nvidia/cuda:${CUDA}.1-devel-ubuntu24.04

FROM ${BASE} AS tools
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates ccache cmake g++ make ninja-build patch python3-venv \
    && python3 -m venv /opt/expertd
ENV PATH=/opt/expertd/bin:$PATH
WORKDIR /src

# The libraries see only engine/native, so no other change compiles them again. A portable build holds
# ggml's CPU backend once for each generation of processor, and loads the best one at start.
FROM tools AS native
ENV EXPERTD_PORTABLE=1
COPY engine/native native
COPY engine/protocol/counters.py protocol/

FROM native AS native-cpu
ARG EXPERTD_CMAKE_ARGS
RUN --mount=type=cache,target=/root/.cache python native/build.py --backend cpu --install /out

FROM native AS native-vulkan
ARG EXPERTD_CMAKE_ARGS
RUN apt-get update && apt-get install -y --no-install-recommends glslc libvulkan-dev spirv-headers
RUN --mount=type=cache,target=/root/.cache python native/build.py --backend vulkan --install /out

FROM ${CUDA_IMAGE} AS cuda-toolkit

FROM native AS native-cuda
ARG EXPERTD_CMAKE_ARGS
ARG CUDA
ENV PATH=/usr/local/cuda/bin:$PATH
# ggml's list for CUDA 12.9, but with machine code for 75, 80 and 90: only driver 575 or later takes its PTX.
ARG ARCHITECTURES_12_9="50-virtual;61-virtual;70-virtual;75;80;86-real;89-real;90;103-real;120a-real;121a-real"
# The backend needs two of the toolkit's libraries at run time. The driver comes from the host.
RUN --mount=type=cache,target=/root/.cache \
    --mount=from=cuda-toolkit,source=/usr/local/cuda-${CUDA},target=/usr/local/cuda \
    if [ "$CUDA" = 12.9 ]; then \
        export EXPERTD_CMAKE_ARGS="-DCMAKE_CUDA_ARCHITECTURES=$ARCHITECTURES_12_9 $EXPERTD_CMAKE_ARGS"; \
    fi \
    && python native/build.py --backend cuda --install /out \
    && cp -P /usr/local/cuda/lib64/libcudart.so.* /usr/local/cuda/lib64/libcublas*.so.* /out

FROM tools AS package
COPY constraints.txt .
RUN CMAKE_ARGS=-DLLAMA_BUILD=OFF pip install --no-cache-dir -c constraints.txt llama-cpp-python
COPY . .
RUN --mount=type=cache,target=/root/.cache pip install -c constraints.txt --config-settings wheel.cmake=false . \
    && pip uninstall -y pip setuptools

FROM ${BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 expertd && useradd --uid 10001 --gid 10001 --home-dir /state expertd \
    && install -d -o expertd -g expertd /models /state
# On this address, a server that is given no API key makes one in /state/api.key.
ENV PATH=/opt/expertd/bin:$PATH \
    EXPERTD_LIB_DIR=/opt/expertd/native \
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
COPY --from=native-cpu /out /opt/expertd/native
COPY --from=package /opt/expertd /opt/expertd

FROM runtime AS vulkan
USER root
RUN apt-get update && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001
COPY --from=native-vulkan /out /opt/expertd/native
COPY --from=package /opt/expertd /opt/expertd

FROM runtime AS cuda
ARG DRIVER_CUDA
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=${DRIVER_CUDA}"
COPY --from=native-cuda /out /opt/expertd/native
COPY --from=package /opt/expertd /opt/expertd
