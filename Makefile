# docs/running.md describes the targets and their variables.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EXTRAS := lab,triton,dev

# These count only on make's command line (some systems set NAME to the host's), and they reach
# the shell as variables, so that no path or label is ever read as a command.
OPTIONS := STUDY DEVICE SHAPES PROFILE NAME SET
given = $(filter command line,$(origin $1))
$(foreach name,$(OPTIONS),$(eval unexport $(name))$(eval export QK_$(name) := $$(value $(name))))
option = $(if $(call given,$1),--$2="$$QK_$1")
flag = $(if $(and $(call given,$1),$(filter-out 0,$($1))),--$2)
CHOICE = $(call option,STUDY,study) $(call option,PROFILE,profile) $(call option,NAME,name) \
	$(call option,SET,set)
UNKNOWN := $(filter-out $(OPTIONS) DRY_RUN FORCE PYTHON VENV,\
	$(foreach name,$(.VARIABLES),$(if $(call given,$(name)),$(name))))
$(if $(UNKNOWN),$(error unknown variable $(UNKNOWN); the known are $(OPTIONS) DRY_RUN FORCE))

.PHONY: figures report test test-all lab setup peers lock
.NOTPARALLEL:

figures: $(VENV)/.installed $(if $(call flag,DRY_RUN,yes),,$(VENV)/.peers)
	@$(BIN)/qkernels figures $(CHOICE) $(call option,DEVICE,device) $(call option,SHAPES,shapes) \
		$(call flag,DRY_RUN,dry-run) $(call flag,FORCE,force)

report: $(VENV)/.installed
	@$(BIN)/qkernels report $(CHOICE)

test: setup $(VENV)/.oracles
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2

test-all: setup $(VENV)/.oracles
	$(BIN)/pytest --numprocesses 2 --all-formats

lab: setup
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks

setup: $(VENV)/.installed $(VENV)/.peers

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qkernels needs Python 3.11 or newer; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@touch $@

# From source, so that it is built for this CPU. Without it the run goes on, and says what it lacks.
$(VENV)/.peers: $(VENV)/.installed
	@$(INSTALL) --editable '.[onnx]' || echo "ONNX Runtime did not install, so its cases will be skipped."
	@echo "Building llama.cpp for this CPU: about five minutes on two cores, once."
	@CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" $(INSTALL) --no-binary llama-cpp-python --editable '.[peers]' \
		|| echo "llama.cpp did not build, so its cases will be skipped. 'make peers' tries again."
	@touch $@

$(VENV)/.oracles: $(VENV)/.installed
	$(INSTALL) --editable '.[oracles]'
	@touch $@

peers: $(VENV)/.installed
	$(BIN)/python -m pip uninstall --quiet --yes llama-cpp-python
	rm -f $(VENV)/.peers
	PIP_NO_CACHE_DIR=1 $(MAKE) $(VENV)/.peers

# Pins what is installed, without the parts of torch that differ between its builds.
lock:
	{ echo "# The tested versions, written by 'make lock'. pyproject.toml lists the dependencies."; \
	  $(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
	  | sed -E -e 's/\+[a-z0-9.]+$$//' -e '/^(nvidia|cuda)[-_]/d'; } > constraints.txt
