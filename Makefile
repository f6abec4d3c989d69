PYTHON ?= python3
# Most tests wait for a cluster, not for a CPU.
WORKERS ?= 6
# The test cluster's Slurm: 22.05, 24.11 or 26.05.
export OUTLAST_TESTS_SLURM = $(SLURM)

.PHONY: demo test test-fast test-nfs lint docs examples bench simulate soak

demo: .venv-demo/.ready
	rm -rf .outlast/compress
	.venv-demo/bin/outlast run examples/compress/compress.yaml
	.venv-demo/bin/outlast logs best

# The tests start outlast thousands of times, and PYTHONDONTWRITEBYTECODE would have each start compile it.
test: .venv/.ready
	.venv/bin/python -m compileall -q src
	.venv/bin/pytest -n $(WORKERS) --dist worksteal

test-fast: .venv/.ready
	.venv/bin/pytest -n auto --dist worksteal tests/unit tests/simulated

test-nfs: .venv/.ready
	.venv/bin/python -m compileall -q src
	.venv/bin/python tests/support/nfs_guest.py

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

docs: .venv/.ready
	.venv/bin/python docs/generate.py

examples: .venv-examples/.ready
	.venv-examples/bin/pytest -m example -s

bench: .venv-bench/.ready
	.venv-bench/bin/python -m compileall -q src
	PYTHONPATH=tests/support .venv-bench/bin/python -m bench.compare $(ONLY)

simulate: .venv/.ready
	.venv/bin/python -m bench.simulate

soak: .venv/.ready
	PYTHONPATH=tests/support .venv/bin/python -m bench.soak $(SEEDS) $(if $(CGROUPS),--cgroups)

.venv/.ready: PACKAGES = -e '.[dev]'
.venv-demo/.ready: PACKAGES = -e .
.venv-examples/.ready: PACKAGES = -e '.[dev]' -r examples/requirements.txt
.venv-bench/.ready: PACKAGES = -e '.[arrow,chat,search,zstd]' aiofiles aiosqlite datasets datatrove distributed httpx orjson pytest hyperqueue submitit

%/.ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
