#!/usr/bin/env bash
# The kernels' tests on the GPU, then the step's benchmark. Run it where the `cuda` and `test` extras are installed.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

"$python" -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu" and "JAX sees no GPU.")' || exit
"$python" -m pytest -q tests/kernels tests/model -k gpu --ignore tests/kernels/test_absent_hardware.py
tests=$?
"$python" -m benchmarks device "$@" && exit "$tests"
