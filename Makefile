PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: serve test test-clients test-page lint

serve: $(VENV)/installed
	$(VENV)/bin/warmturn serve $(MODEL) $(FLAGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile $(FLAGS)

# Real agent programs, in a network namespace that has only loopback. Needs Linux, npm and iproute2.
test-clients: $(VENV)/installed-dev $(VENV)/clients/installed
	CLIENTS=$(VENV)/clients unshare --map-root-user --net sh -c 'ip link set lo up && \
		$(VENV)/bin/pytest --quiet --capture=no tests/clients/test_agents.py $(FLAGS)'

# The built-in page, in the Chromium that is on PATH.
test-page: $(VENV)/installed-dev
	$(PIP) --editable '.[page]'
	$(VENV)/bin/pytest --quiet tests/page $(FLAGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

# The tests read trl's chat templates, and need none of its code or dependencies.
$(VENV)/installed-dev: $(VENV)/installed
	$(PIP) --editable '.[dev,cuda]'
	$(PIP) --no-deps trl
	touch $@

$(VENV)/clients/installed: tests/clients/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-audit --no-fund
	touch $@
