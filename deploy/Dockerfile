# One image for the head and the workers, since Ray needs the same Python on both.
# From the top of the checkout: docker build -f deploy/Dockerfile -t sluice:0.1.0 .

# `devel`, because vLLM compiles kernels as it starts. The CUDA release is the one torch is built on.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 10001 sluice
ENV PATH=/opt/venv/bin:$PATH \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1

# The dependencies come first, so that a change to Sluice's source does not fetch them again.
WORKDIR /opt/sluice
COPY pyproject.toml ./
RUN pip install --no-cache-dir uv \
    && uv pip install --no-cache --compile-bytecode --python /opt/venv/bin/python \
        --requirements pyproject.toml --extra gpu
# Prebuilt kernels, which each new pod would otherwise download or compile. A build has no GPU, and
# the `vllm` command fails unless it finds a device. The kernels still follow torch's CUDA release.
RUN VLLM_TARGET_DEVICE=cpu PIP_NO_CACHE_DIR=1 vllm download-kernels
COPY . .
RUN uv pip install --no-cache --compile-bytecode --python /opt/venv/bin/python --no-deps .

USER 10001
ENV USER=sluice
WORKDIR /home/sluice
# Where this file is missing, Ray's dashboard asks three clouds' metadata services where it runs.
RUN echo '{}' >ray_bootstrap_config.yaml
