# From the repository's root: docker build --file launch/Dockerfile --build-arg EXTRAS=cuda --tag IMAGE .
FROM python:3.12-slim

# As process 1, Python would ignore SIGTERM until it has a handler.
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cuda
COPY pyproject.toml README.md /source/
COPY bsf_jax /source/bsf_jax
COPY configs /source/configs
COPY launch /source/launch
RUN pip install --no-cache-dir "/source[${EXTRAS}]"

ENTRYPOINT ["tini", "--"]
CMD ["bsf", "--help"]
