# Every target sets up the environment it needs, under .venv*.
PYTHON ?= python3
JOBS ?= 2
VENV ?= .venv
NEWEST ?= .venv-newest
# Scalar C++ around the kernels: it builds faster, and no new process has to probe the CPU's vector units.
TORCHINDUCTOR_VEC_ISA_OK ?= 0
TEST_ENV = OMP_NUM_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=$(TORCHINDUCTOR_VEC_ISA_OK)
PYTEST = -m pytest -n $(JOBS) --dist worksteal --timeout 900 --durations 15

.PHONY: demo test test-slow test-newest test-install lint fuzz benchmark clean

demo: $(VENV)/.ready
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.ready
	$(TEST_ENV) $(VENV)/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.ready
	$(TEST_ENV) $(VENV)/bin/python $(PYTEST) -m slow $(ARGS)

test-newest: $(NEWEST)/.ready
	$(TEST_ENV) $(NEWEST)/bin/python $(PYTEST) -m core $(ARGS)

# The wheel and the git URL, each into a new environment outside the checkout. They take HEAD, not what is uncommitted.
test-install: $(VENV)/.ready
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; uv=$(abspath $(VENV))/bin/uv; unset PYTHONPATH; cd "$$work"; \
	git clone --quiet "$(CURDIR)" clone; $$uv build --quiet --wheel --out-dir . clone; cp -r clone/examples .; rm -rf clone; \
	for source in *.whl "git+file://$(CURDIR)"; do \
		$$uv venv --quiet --clear --python $(abspath $(VENV))/bin/python env; \
		$$uv pip install --quiet --python env/bin/python torch==2.11.0 'numpy<2.4' "$$source"; \
		$(TEST_ENV) env/bin/python examples/demo.py; \
		$(TEST_ENV) env/bin/inductor-ext run -m this 2>&1 | grep "compiled nothing"; \
	done

lint: $(VENV)/.ready
	$(VENV)/bin/ruff check
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

fuzz: $(VENV)/.ready
	$(VENV)/bin/python -m tests.fuzz $(ARGS)

benchmark: $(VENV)/.ready
	$(VENV)/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-newest build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.ready: REQUIRED = torch==2.11.0 'numpy<2.4' -e '.[dev]'
$(NEWEST)/.ready: REQUIRED = torch==2.16.0 -e '.[dev]'
$(VENV)/.ready $(NEWEST)/.ready: setup.cfg Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python $(REQUIRED)
	touch $@
