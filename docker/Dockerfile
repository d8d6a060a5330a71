# Targets: `base` for a validator or trainer, and `miner`, which adds SGLang.
#   docker build -f docker/Dockerfile --target miner -t grail-miner .
# SGLang compiles kernels as it runs, with this image's nvcc: keep it at the CUDA of SGLang's build.
ARG CUDA_IMAGE=nvidia/cuda:13.4.3-devel-ubuntu24.04

FROM ${CUDA_IMAGE} AS libraries
# Triton builds the head's launcher as it runs, with gcc and Python's headers.
# Ubuntu keeps only a package's newest version, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        bubblewrap build-essential ca-certificates curl libnuma1 libseccomp2 \
        python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/grail
ENV PATH=/opt/grail/bin:$PATH
COPY constraints.txt /opt/constraints.txt
RUN pip install --no-cache-dir --constraint /opt/constraints.txt torch

# torch has FlashAttention 2. FLASH_ATTN=2.8.3 adds its own package, which has no wheel for this
# torch. Compiling it takes hours, once: the stage depends on torch's pin alone.
FROM ${CUDA_IMAGE} AS pins
COPY constraints.txt /constraints.txt
RUN grep '^torch==' /constraints.txt > /torch.txt

FROM ${CUDA_IMAGE} AS flash-attn
ARG FLASH_ATTN=none
ARG MAX_JOBS=4
ENV FLASH_ATTENTION_FORCE_BUILD=TRUE
COPY --from=pins /torch.txt /torch.txt
# hadolint ignore=DL3008,DL3013
RUN mkdir /wheels && if [ "$FLASH_ATTN" != none ]; then \
        apt-get update && apt-get install -y --no-install-recommends python3-dev python3-venv \
        && rm -rf /var/lib/apt/lists/* && python3 -m venv /build \
        && /build/bin/pip install --no-cache-dir -r /torch.txt ninja packaging psutil setuptools wheel \
        && PATH="/build/bin:$PATH" pip wheel --no-cache-dir --no-build-isolation --no-deps \
            --wheel-dir /wheels "flash-attn==$FLASH_ATTN"; \
    fi

FROM libraries AS base
COPY --from=flash-attn /wheels /wheels
COPY pyproject.toml README.md LICENSE /source/
COPY grail /source/grail
RUN find /wheels -name '*.whl' -exec pip install --no-cache-dir {} + \
    && pip install --no-cache-dir --constraint /opt/constraints.txt "/source[reasoning-gym,wandb]" \
    && rm -r /source /wheels \
    && install -d -m 1777 /state && install -d /wallets/wallet/hotkeys
# Any user id may run it, so that it can be the one that owns the hotkey's file.
ENV HOME=/state USER=grail GRAIL_CACHE_DIR=/state/cache TRITON_CACHE_DIR=/state/triton \
    HF_HUB_DISABLE_TELEMETRY=1
USER 1000:1000
WORKDIR /state
ENTRYPOINT ["grail"]

FROM base AS miner
ARG SGLANG=1.0.1
# PyTorch's index of its cu134 wheels. Without it, pip takes a torch that is built for CUDA 13.2.
ARG TORCH_INDEX=
USER 0:0
RUN python3 -m venv /opt/sglang \
    && PIP_EXTRA_INDEX_URL="$TORCH_INDEX" /opt/sglang/bin/pip install --no-cache-dir "sglang==$SGLANG"
ENV GRAIL_PIPELINE_PYTHON=/opt/sglang/bin/python
USER 1000:1000
