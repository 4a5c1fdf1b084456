PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH_VENV ?= .venv-bench
LATEST_VENV ?= .venv-latest
KERNEL_VENV ?= .venv-kernels
KERNEL_PYTHON ?= python3.12
TEST_PACKAGES := $(VENV)/.has-demo $(VENV)/.has-test $(VENV)/.has-dictionary-learning
# The tests' programs are tiny, so optimising them takes longer than running them. `test-kernels` does optimise.
QUICK := PYTHONDONTWRITEBYTECODE= JAX_DISABLE_MOST_OPTIMIZATIONS=1 XLA_FLAGS=--xla_cpu_parallel_codegen_split_count=1 OMP_NUM_THREADS=1
PYTEST := pytest -rfEs --numprocesses=2 --dist=worksteal

.PHONY: demo notebook test test-long test-latest test-latest-jax lint test-kernels test-slurm bench

# Harvesting first runs GPT-2 once, for three passes of training and for the codes.
demo: $(VENV)/.has-demo
	$(BIN)/bsf harvest --model=openai-community/gpt2 --layer=6 --tokens=2e5 --out=runs/demo-store \
	  --text "$$($(BIN)/python -c 'from bsf_jax.config import load_config; print(load_config("demo").data.text)')"
	$(BIN)/bsf train --workdir=runs/demo --config.data.path=runs/demo-store \
	  --config.model.num_blocks=1024 --config.model.k=8 --config.train.tokens=6e5
	$(BIN)/bsf encode runs/demo --out=runs/demo/codes
	$(BIN)/bsf report runs/demo/codes --out=runs/demo/report.html

notebook: demo $(VENV)/.has-notebook
	$(BIN)/jupyter execute notebooks/months.ipynb

# The report is tested in the `chromium` on the PATH, or else in Playwright's own.
test: $(TEST_PACKAGES)
	command -v chromium || $(BIN)/playwright install chromium
	$(QUICK) $(BIN)/$(PYTEST) -m 'not long'

# Jobs of several processes that are killed and resumed, and steering measured on the whole of GPT-2.
test-long: $(TEST_PACKAGES)
	$(QUICK) $(BIN)/$(PYTEST) -m long

# SAELens holds transformers back, so what leans on transformers or the Hub is tested again on the versions that
# `pip install .` resolves. Delete $(LATEST_VENV) to resolve them anew.
test-latest: $(LATEST_VENV)/.ready
	$(QUICK) $(LATEST_VENV)/bin/$(PYTEST) -m 'not long' tests/lm tests/corpus tests/data tests/lens tests/test_torch.py \
	  tests/exchange/test_sharing.py tests/formats/test_spelling.py tests/probing/test_answers.py bsf_jax/lm bsf_jax/torch \
	  tests/exchange/test_importers.py::test_our_own_from_the_hub_and_a_typo_that_stays_local

# Python 3.11 holds jax back. These run the models, checkpoints and several hosts on the newest, and need no PyTorch.
test-latest-jax: $(KERNEL_VENV)/.ready
	JAX_PLATFORMS=cpu $(QUICK) $(KERNEL_VENV)/bin/$(PYTEST) -m 'not long' -k 'not bert' tests/released tests/devices/test_mesh.py \
	  tests/lm/test_attention.py tests/lm/test_linear_attention.py \
	  tests/jobs/test_hosts.py::test_a_signal_to_any_one_host_saves_and_stops_all

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The GPU kernels need a newer jax than Python 3.11 gets.
test-kernels: $(KERNEL_VENV)/.ready
	JAX_PLATFORMS=cpu $(KERNEL_VENV)/bin/pytest --forbid-skips tests/kernels tests/model tests/training/test_step.py

test-slurm: $(VENV)/.has-test
	tests/slurm.sh $(BIN)/pytest tests/jobs/test_slurm.py

# Huge pages are the fastest setting of every contender, and most of all of the peers, which allocate more.
bench: $(BENCH_VENV)/.ready
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# Its files are a reference for our importer. Its own dependencies would clash with ours.
$(VENV)/.has-dictionary-learning: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps dictionary-learning==0.1.0
	touch $@

# The plain installation comes first, and the tests' packages may not change its versions of the main libraries.
$(LATEST_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(LATEST_VENV)
	$(LATEST_VENV)/bin/python -m pip install --quiet --no-compile --editable .
	$(LATEST_VENV)/bin/python -m pip freeze | grep -iE '^(huggingface.hub|jax|tokenizers|transformers)==' > $@.txt
	$(LATEST_VENV)/bin/python -m pip install --quiet --no-compile --requirement $@.txt --editable '.[test-latest]'
	touch $@

$(KERNEL_VENV)/.ready: pyproject.toml
	$(KERNEL_PYTHON) -m venv $(KERNEL_VENV)
	$(KERNEL_VENV)/bin/python -m pip install --quiet --editable '.[compile]'
	touch $@

$(BENCH_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --quiet --editable '.[bench]'
	touch $@
