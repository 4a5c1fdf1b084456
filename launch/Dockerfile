# From the repository's root: docker build --file launch/Dockerfile --build-arg EXTRAS=cuda --tag IMAGE .
# EXTRAS is cuda for CUDA 13, which needs driver 580 or later; cuda12 for an older driver; or tpu.
FROM python:3.12-slim

# As process 1, Python would ignore SIGTERM until it has a handler.
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cuda
COPY pyproject.toml README.md /source/
COPY bsf_jax /source/bsf_jax
COPY configs /source/configs
COPY launch /source/launch
RUN pip install --no-cache-dir "/source[${EXTRAS}]"

# GKE mounts the GPU's driver here, and does not put it on the path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

ENTRYPOINT ["tini", "--"]
CMD ["bsf", "--help"]
