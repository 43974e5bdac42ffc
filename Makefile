# Each target builds .venv when it is missing. ARGS goes to the command: make train ARGS="hw=cpu2".
BIN := .venv/bin
READY := .venv/.installed
PARALLEL := -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
QUICK := $(addprefix tests/algorithms/test_,losses.py policy_gradient.py supervised.py) \
	$(addprefix tests/data/test_,demonstrations.py files.py reading.py rows.py) \
	tests/engines/test_ddp.py tests/models/test_fast_path.py tests/test_design.py

.PHONY: train test quick lint docs bench bundle

train: $(READY)
	$(BIN)/python -m trainers $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) $(ARGS)

quick: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) -m "not launch" $(QUICK) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/reference.py > docs/config.md

bench: $(READY)
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

bundle: $(READY)
	$(BIN)/python tools/bundle.py $(ARGS)

# Not $(PYTHON): that variable names the workers' interpreter.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || python3 -m venv .venv
	@echo "Installing into .venv. With CUDA's torch that is several GB, and takes minutes."
	$(BIN)/python -m pip install -q -c constraints.txt torch triton
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
