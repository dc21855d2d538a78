PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: serve test lint

serve: $(VENV)/installed
	$(VENV)/bin/warmturn serve $(MODEL) $(FLAGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile $(FLAGS)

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
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps trl
	touch $@
