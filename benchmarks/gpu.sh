#!/usr/bin/env bash
# On a Hopper GPU: the kernels' tests, a whole small job, and the timings of the step and of a harvest. It needs no network.
# Run it where the `cuda` and `test` extras are installed. With --toy, it runs at tiny sizes, on a CPU too.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the GPU
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export XDG_CACHE_HOME=$scratch
failed=0

if [[ ${1:-} != --toy ]]; then
  "$python" -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu" and "JAX sees no GPU.")' || exit
fi

# These two are not timed, so they run side by side.
"$python" -m pytest -q --numprocesses=auto --maxprocesses=4 -k gpu --ignore-glob='*absent*' \
  tests/kernels tests/model tests/lm/test_attention.py &
tests=$!
"$python" -m benchmarks whole-job "$@" || failed=1
wait "$tests" || failed=1

# A process for each, since JAX never gives its memory back to PyTorch.
"$python" -m benchmarks device "$@" || failed=1
"$python" -m benchmarks device-harvest "$@" || failed=1
exit "$failed"
