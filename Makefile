PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LOCK = requirements-dev.lock
# A pytest marker expression. `make test MARKERS=` runs every test.
MARKERS ?= not slow
# The oldest Python that twocoins-sdk supports.
SDK_PYTHON ?= python3.11
SDK_VENV ?= .venv-sdk

.PHONY: demo test test-sdk lint bench dist lock

demo: $(VENV)/.runtime
	@$(BIN)/twocoins demo

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "$(MARKERS)" $(ARGS)

# Runs against the installed wheel, with none of the servers' libraries.
test-sdk: $(SDK_VENV)/.test
	$(SDK_VENV)/bin/python -m pip install --quiet --force-reinstall --no-deps ./client_sdk
	$(SDK_VENV)/bin/pytest -n auto --maxprocesses 4 --dist worksteal -m "$(MARKERS)" \
		--confcutdir tests/client_sdk tests/client_sdk $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# Builds both distributions in dist/, each wheel from its sdist, ready for `twine upload`.
dist: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m build --no-isolation --outdir dist client_sdk
	$(BIN)/python -m build --no-isolation --outdir dist .
	$(BIN)/twine check --strict dist/*

# Pins the latest release of every development dependency.
lock:
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/python -m pip install --quiet --group dev '.[postgres]'
	echo '# Constraints for the development environment. Regenerate with `make lock`.' > $(LOCK)
	.venv-lock/bin/python -m pip freeze --exclude twocoins >> $(LOCK)
	rm -r .venv-lock

# Separate stamps, so that the demo does not wait for the development tools.
$(VENV)/.runtime: pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --group dev --editable '.[postgres]'
	@touch $@

# Not locked: the lock file is resolved for the latest Python. --group needs pip 25.1.
$(SDK_VENV)/.test: pyproject.toml client_sdk/pyproject.toml
	$(SDK_PYTHON) -m venv --upgrade-deps $(SDK_VENV)
	$(SDK_VENV)/bin/python -m pip install --quiet --group sdk-test './client_sdk[helper]'
	@touch $@
