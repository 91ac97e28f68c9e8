PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
export PATH := $(BIN):$(PATH)
# The install compiles nothing, so without a bytecode cache every new process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint export docs bench

demo: $(VENV)/installed
	"$(BIN)/that-nlp" prepare sample_data/Womens_Clothing_Reviews.csv \
		--text "Review Text" --label "Department Name" --meta Title --meta "Division Name" \
		--transform normalize_whitespace --transform lower --augment keyboard_typos:p=0.5 --augment lower \
		--val-ratio 0.2 --tokenizer FacebookAI/roberta-base --out demo_output --overwrite

# Three processes on two cores, since the tests of Ray and of several ranks often wait.
test: $(VENV)/installed-dev
	"$(BIN)/pytest" -n 3 --dist worksteal

# The floors of settings.ini, in an environment of their own. The notebooks use TextTrainer, which needs more.
test-oldest:
	PIP_CONSTRAINT="$(abspath .ci/constraints.txt) $(abspath .ci/oldest.txt)" \
		PYTEST_ADDOPTS="--ignore tests/test_notebooks.py" $(MAKE) test VENV=.venv-oldest

lint: $(VENV)/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports" --no-cache
	"$(BIN)/mypy"

export: $(VENV)/installed-dev
	"$(BIN)/nbdev-export"
	@# nbdev rewrites pyproject.toml unchanged, which is no reason to install again.
	@touch $(VENV)/installed-dev $(VENV)/installed

docs: export
	@command -v quarto >/dev/null || { echo "make docs needs Quarto on PATH: https://quarto.org/docs/get-started/"; exit 1; }
	"$(BIN)/nbdev-readme"
	"$(BIN)/nbdev-docs"

bench: $(VENV)/installed-dev
	@test -n "$(THAT_NLP_DATA)" || { echo "make bench needs THAT_NLP_DATA: see sample_data/ABOUT.md"; exit 1; }
	cd nbs && THAT_NLP_BENCH=1 THAT_NLP_DATA="$(abspath $(THAT_NLP_DATA))" \
		"$(BIN)/exec_nb" benchmarks.ipynb --dest benchmarks.ipynb --exc-stop
	"$(BIN)/nbdev-clean" --fname nbs/benchmarks.ipynb

$(VENV)/installed: settings.ini pyproject.toml
	test -d "$(VENV)" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet --no-compile -e .
	touch $@

$(VENV)/installed-dev: settings.ini pyproject.toml
	test -d "$(VENV)" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet --no-compile -e ".[dev,ray]"
	touch $@ $(VENV)/installed
