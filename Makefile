# docs/running.md describes the targets and their variables.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EXTRAS := lab,triton,dev
FOR_PYTHON ?= 3.12
DOWNLOAD = $(BIN)/python -m pip download --quiet --constraint constraints.txt --dest bundle \
	--only-binary :all: --python-version $(FOR_PYTHON)
BUNDLED := ipykernel loky markdown-it-py papermill platformdirs pydantic python-slugify ruamel.yaml

# These count only on make's command line (some systems set NAME to the host's), and they reach
# the shell as variables, so that no path or label is ever read as a command.
OPTIONS := STUDY DEVICE SHAPES MODEL CLUSTER PROFILE NAME SET ARCHIVE MINUTES STEPS
given = $(filter command line,$(origin $1))
$(foreach name,$(OPTIONS),$(eval unexport $(name))$(eval export QK_$(name) := $$(value $(name))))
option = $(if $(call given,$1),--$2="$$QK_$1")
flag = $(if $(and $(call given,$1),$(filter-out 0,$($1))),--$2)
CHOICE = $(call option,STUDY,study) $(call option,PROFILE,profile) $(call option,NAME,name) \
	$(call option,SET,set)
UNKNOWN := $(filter-out $(OPTIONS) DRY_RUN FORCE PYTHON VENV FOR_PYTHON,\
	$(foreach name,$(.VARIABLES),$(if $(call given,$(name)),$(name))))
$(if $(UNKNOWN),$(error unknown variable $(UNKNOWN); the known are $(OPTIONS) DRY_RUN FORCE))

.PHONY: figures targets check-peers report campaign merge bundle test test-all doctor slurm lab setup peers lock
.NOTPARALLEL:

figures: $(VENV)/.installed $(if $(call flag,DRY_RUN,yes),,$(VENV)/.peers)
	@$(BIN)/qkernels figures $(CHOICE) $(call option,DEVICE,device) $(call option,SHAPES,shapes) \
		$(call option,MODEL,model) $(call option,CLUSTER,cluster) \
		$(call flag,DRY_RUN,dry-run) $(call flag,FORCE,force)

targets:
	@$(MAKE) --no-print-directory figures STUDY=cpu_race

check-peers: setup $(VENV)/.oracles
	@$(BIN)/qkernels check-peers $(call option,DEVICE,device) $(call option,NAME,name)

report: $(VENV)/.installed
	@$(BIN)/qkernels report $(CHOICE)

# With a bundle, this runs on the machine's own Python and torch, and needs no network.
CAMPAIGN = -m qkernels.runner campaign $(call option,ARCHIVE,archive) $(call option,MINUTES,minutes) \
	$(call option,STEPS,steps)
ifneq ($(wildcard bundle/*.whl),)
campaign: bundle/installed
	@PYTHONPATH="$$PWD:$$PWD/bundle/installed" JUPYTER_PATH="$$PWD/bundle/installed/share/jupyter" \
		$(PYTHON) $(CAMPAIGN)
else
campaign: $(VENV)/.gpu-peers
	@$(BIN)/python $(CAMPAIGN)
endif

merge: $(VENV)/.installed
	@$(BIN)/qkernels merge "$(if $(call given,ARCHIVE),$$QK_ARCHIVE,campaign.zip)"
	@$(BIN)/qkernels report

bundle: $(VENV)/.installed
	$(DOWNLOAD) $(BUNDLED)
	$(DOWNLOAD) --no-deps gguf humming-kernels
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir bundle gemlite

bundle/installed: $(wildcard bundle/*.whl)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $@ $^
	@touch $@

test: setup $(VENV)/.oracles
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2

test-all: setup $(VENV)/.oracles
	$(BIN)/pytest --numprocesses 2 --all-formats

doctor: $(VENV)/.installed
	@$(BIN)/qkernels doctor

slurm:
	@$(PYTHON) tests/local_slurm.py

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

$(VENV)/.gpu-peers: $(VENV)/.installed
	@$(INSTALL) --editable '.[gpu-peers]' || echo "The GPU peers did not install, so their cases will be skipped."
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
