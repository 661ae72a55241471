# The devel image, because FlashInfer builds its kernels with nvcc.
ARG CUDA_VERSION=13.0.1
FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04

# Triton compiles a small C launcher against Python's headers at run time.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates curl ninja-build python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/aserve
ENV PATH=/opt/aserve/bin:$PATH

# The dependencies get a layer of their own, so that a change to the source does not download them again.
COPY pyproject.toml README.md /tmp/source/
RUN pip install --no-cache-dir "/tmp/source[cuda,otel]"
COPY aserve /tmp/source/aserve
RUN pip install --no-cache-dir --no-deps --force-reinstall /tmp/source && rm -rf /tmp/source

# The server writes only under /cache and /tmp. Mount models read-only under /models.
RUN useradd --uid 10001 --no-create-home --home-dir /cache aserve \
    && install -d -o aserve -g aserve /cache \
    && install -d -m 555 /models
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    FLASHINFER_WORKSPACE_BASE=/cache/flashinfer \
    PYTHONUNBUFFERED=1
USER 10001
WORKDIR /cache

# FlashInfer's kernels depend on a model's heads alone, and building them needs no GPU. They are built for the most
# common heads, unless MODEL names a model on the hub.
ARG MODEL=""
ARG FLASHINFER_CUDA_ARCH_LIST="9.0a"
ARG MAX_JOBS=4
RUN mkdir /tmp/common \
    && echo '{"model_type": "llama", "head_dim": 128, "dtype": "bfloat16"}' > /tmp/common/config.json \
    && aserve build-kernels --model "${MODEL:-/tmp/common}" \
    && rm -r /tmp/common

EXPOSE 30000
HEALTHCHECK --interval=15s --timeout=5s --start-period=10m \
    CMD ["curl", "--fail", "--silent", "http://127.0.0.1:30000/health"]
ENTRYPOINT ["aserve", "--host", "0.0.0.0", "--port", "30000"]
CMD ["--model", "/models/model"]
