PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow lint yardstick docs translations

demo: $(VENV)/installed
	$(BIN)/icu-fairness demo data/demo

test: $(VENV)/installed
	$(BIN)/pytest -n logical --maxprocesses 3 --dist loadgroup -m "not slow"

test-slow: $(VENV)/installed
	$(BIN)/pytest -n 2 -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32
	$(BIN)/mypy --platform darwin
	$(BIN)/lint-imports

# The stock libraries, with TensorFlow, for benchmarks/speed/against_libraries.py.
yardstick:
	$(PYTHON) -m venv .venv-yardstick
	.venv-yardstick/bin/pip install --quiet --constraint constraints.txt aif360 diffprivlib fairlearn imbalanced-learn tensorflow-cpu

docs: $(VENV)/installed
	$(BIN)/python -c "import json, icu_fairness.types.result as r; print(json.dumps(r.Result.model_json_schema(), indent=1))" > docs/latest.schema.json

# Adds the source's new sentences to each catalogue, and removes those that are gone.
translations: $(VENV)/installed
	$(BIN)/pybabel -q extract -F pyproject.toml -k tr -k trn:1,2 -k translatable --no-location -o $(VENV)/messages.pot .
	$(BIN)/pybabel -q update -i $(VENV)/messages.pot -l pt_BR -o icu_fairness/report/translations/pt_BR.po \
		--ignore-obsolete --no-fuzzy-matching --ignore-pot-creation-date --width 120

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
