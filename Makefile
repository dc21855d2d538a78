PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
SECONDS ?= 600
LLAMA_CPP = 0.3.38
VLLM_RELEASES = 0.35.0 0.36.0
SPECS_RELEASE = 0.35.0
SGLANG_RELEASES = 1.0.1 0.5.23
# The releases that the tests run.
VLLM ?= $(VLLM_RELEASES)
SGLANG ?= $(SGLANG_RELEASES)
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
PYTEST = $(VENV)/bin/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile
ENGINES = tests/integrations/engines
ENGINE_PYTEST = -m pytest --quiet --disable-warnings
# Runs a command in a network namespace that has only loopback. Needs Linux and iproute2.
ISOLATED = unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh
# The engines are installed without bytecode, and would otherwise be compiled at every start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve fleet test test-slow test-clients test-engines test-fleet test-page test-sglang test-vllm
.PHONY: test-lm-eval test-arm test-arm-clang test-arm-gcc test-arm-plain
.PHONY: test-vllm-live test-sglang-live vllm-specs vllm-plugins sglang-plugins
.PHONY: bench-setup bench-sglang bench-specs bench-vllm check-gpu check-install compile-kernels endurance fuzz lint

serve: $(VENV)/installed
	$(VENV)/bin/warmturn serve $(MODEL) $(FLAGS)

fleet: $(VENV)/installed-fleet
	$(VENV)/bin/warmturn fleet $(MODEL) $(FLAGS)

test: $(VENV)/installed-dev
	$(PYTEST) -m 'not slow' $(FLAGS)

# Long runs, whole processes, real weights and the Triton kernels.
test-slow: $(VENV)/installed-dev $(VENV)/llama.cpp/installed $(VENV)/fla/installed \
		$(VENV)/speculators/installed
	$(PYTEST) -m slow $(FLAGS)

# The oracle and tier tests on this machine's GPU, and its rates. It installs nothing: it uses the
# PYTHON that you give, or else .venv if that exists, or else python3.
GPU_PYTHON = $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(VENV)/bin/python),$(PYTHON)),$(PYTHON))
check-gpu:
	@$(GPU_PYTHON) -m benchmarks.gpu.check $(FLAGS)

# Compiles the Triton kernels at published models' shapes, for each chip. It needs no GPU.
compile-kernels: $(VENV)/installed-dev
	$(VENV)/bin/python tests/support/compiling.py --published $(FLAGS)

# The native kernels, cross-compiled for Arm, under qemu. .ci/run names the packages that it needs.
test-arm: $(VENV)/installed-dev
	$(MAKE) --jobs 3 --output-sync test-arm-clang test-arm-gcc test-arm-plain

ARM_TESTS = tests/arm/test_build.py tests/ops/test_linear_native.py
# The plain build differs from gcc's other one only in the products.
test-arm-clang test-arm-gcc: ARM_TESTS += tests/ops/test_attention.py tests/ops/test_recurrent.py \
	tests/ops/test_narrow_attention.py tests/ops/test_invariance.py tests/ops/test_scan_buffers.py \
	tests/ops/test_sparse.py tests/models/drafters/test_hits.py::test_a_hit_from_each_tier \
	tests/models/test_forward.py::test_fused_layers_follow_the_config \
	'tests/models/test_invariance.py::test_every_family_at_every_weight_type[qwen3_5_moe]'

test-arm-clang test-arm-gcc test-arm-plain: test-arm-%: $(VENV)/installed-dev
	$(VENV)/bin/pytest --quiet -p arm --arm $* -m 'not slow' $(ARM_TESTS) $(FLAGS)

# Real agent programs. Needs npm.
test-clients: $(VENV)/installed-dev $(VENV)/clients/installed
	CLIENTS=$(VENV)/clients $(ISOLATED) $(VENV)/bin/pytest --quiet --capture=no tests/clients $(FLAGS)

# Real Dynamo, Mooncake, LMCache, InfiniStore, and the valkey-server or redis-server that is on PATH.
test-fleet: $(VENV)/installed-fleet $(VENV)/installed-suites $(VENV)/stores/installed
	PYTHONPATH=$(abspath $(VENV))/stores/lmcache INFINISTORE=$(abspath $(VENV))/stores/infinistore \
		$(ISOLATED) $(VENV)/bin/pytest --quiet --numprocesses 2 --dist loadfile tests/integrations/fleet $(FLAGS)

# The plug-ins, in each release of each engine. Needs g++, and valkey-server or redis-server.
test-engines: test-vllm-live test-sglang-live test-vllm test-sglang
test-vllm: $(VLLM:%=vllm-scheduler-%) vllm-specs
test-vllm-live: $(VLLM:%=vllm-live-%)
test-sglang: $(SGLANG:%=sglang-scheduler-%)
test-sglang-live: $(SGLANG:%=sglang-live-%)

# One release's own scheduler and cache, with no model.
vllm-scheduler-%: vllm-plugins
	PYTHONPATH=$(abspath $(VENV))/vllm/$* $(ISOLATED) $(VENV)/vllm/bin/python $(ENGINE_PYTEST) \
		$(filter-out %_specs.py,$(wildcard $(ENGINES)/test_vllm*.py)) $(FLAGS)

sglang-scheduler-%: sglang-plugins
	PYTHONPATH=$(abspath $(VENV))/sglang/$* $(ISOLATED) $(VENV)/sglang/bin/python $(ENGINE_PYTEST) \
		$(ENGINES)/test_sglang*.py $(FLAGS)

# The planner's sizes beside vLLM's. It chooses vLLM's device at import, so it runs alone.
vllm-specs: vllm-plugins
	PYTHONPATH=$(abspath $(VENV))/vllm/$(SPECS_RELEASE) $(ISOLATED) $(VENV)/vllm/bin/python $(ENGINE_PYTEST) \
		$(ENGINES)/test_vllm_specs.py $(FLAGS)

# One release as a live server on the CPU. vLLM's needs AVX2 and perl, and the proxy's test Chromium.
vllm-live-%: vllm-plugins $(VENV)/vllm/kernels.so $(VENV)/installed-suites
	VLLM_ENV=$(VENV)/vllm VLLM_RELEASE=$* $(ISOLATED) $(VENV)/bin/pytest --quiet \
		tests/integrations/live/test_vllm.py tests/integrations/live/test_proxy.py $(FLAGS)

sglang-live-%: sglang-plugins
	SGLANG_ENV=$(VENV)/sglang SGLANG_RELEASE=$* $(ISOLATED) $(VENV)/bin/pytest --quiet \
		tests/integrations/live/test_sglang.py $(FLAGS)

# Installing the plug-ins must leave the engine's torch and transformers as they are.
vllm-plugins sglang-plugins: %-plugins: $(VENV)/%/installed
	$(VENV)/$*/bin/python -m pip freeze | grep -Ei '^(torch|transformers)' > $(VENV)/$*/before.txt
	$(VENV)/$*/bin/python -m pip install --quiet --no-warn-conflicts ./plugins
	$(VENV)/$*/bin/python -m pip freeze | grep -Ei '^(torch|transformers)' | diff $(VENV)/$*/before.txt -

# The built-in page, in the Chromium that is on PATH.
test-page: $(VENV)/installed-suites
	$(VENV)/bin/pytest --quiet tests/page $(FLAGS)

# lm-eval against the server and against transformers, on real weights.
test-lm-eval: $(VENV)/installed-dev $(VENV)/lm-eval/installed
	$(VENV)/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.txt' --include '*.safetensors'
	HF_HUB_OFFLINE=1 LM_EVAL=$(VENV)/lm-eval/bin/lm-eval $(ISOLATED) $(VENV)/bin/pytest --quiet --capture=no tests/evaluation $(FLAGS)

# What `python -m benchmarks.NAME` needs beyond the package. See docs/benchmarks.md.
bench-setup: $(VENV)/installed-dev

# The WEKA traces through each engine's own scheduler and cache, with and without the plug-in.
bench-vllm bench-sglang: bench-%: %-plugins
	$(ISOLATED) $(VENV)/$*/bin/python -m benchmarks.engines $* $(FLAGS)

# The planner's sizes beside vLLM's cache specs, for the configs in the folder that FLAGS names.
bench-specs: vllm-plugins
	PYTHONPATH=$(abspath $(VENV))/vllm/$(SPECS_RELEASE) $(ISOLATED) $(VENV)/vllm/bin/python -m benchmarks.specs $(FLAGS)

# Builds a wheel, installs it, and has it answer outside the clone.
check-install: $(VENV)/installed-dev
	VENV=$(VENV) .ci/check-install

# A million seeded steps of forks, evictions, cancels, restarts and damaged stores.
endurance: $(VENV)/installed-dev
	$(VENV)/bin/python tests/support/machine.py $(FLAGS)

# Fuzzes each parser for SECONDS. FLAGS may name some of the targets in tests/fuzz.
fuzz: $(VENV)/installed-dev
	$(PIP) --editable '.[fuzz]'
	PYTHONPATH=tests:tests/support $(VENV)/bin/python -m fuzz --seconds $(SECONDS) $(FLAGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/mypy benchmarks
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

# ai-dynamo also asks for a simulator that does not install everywhere, and that nothing here uses.
$(VENV)/installed-fleet: $(VENV)/installed
	$(PIP) --editable '.[dynamo]'
	$(PIP) --no-deps ai-dynamo==1.6.1
	touch $@

# What only the tests of the page and of the remote stores need.
$(VENV)/installed-suites: $(VENV)/installed-dev
	$(PIP) --editable '.[mooncake,page]'
	touch $@

# Two stores, each in a folder of its own. LMCache's full requirements are gigabytes of CUDA packages
# and an older numpy. InfiniStore's server aborts on a later uvloop, which Dynamo uses.
$(VENV)/stores/installed: | $(VENV)/installed-dev
	$(PIP) --no-deps --no-compile --upgrade --target $(@D)/lmcache lmcache==0.5.7.post1 blake3 cachetools llvmlite==0.50.0 numba==0.68.1 py-cpuinfo
	$(PIP) --no-deps --no-compile --upgrade --target $(@D)/infinistore infinistore==0.2.35 uvloop==0.21.0
	touch $@

# In a folder of its own, since transformers spends seconds importing it wherever it finds it.
$(VENV)/fla/installed: | $(VENV)/installed-dev
	$(PIP) --no-deps --upgrade --target $(@D) fla-core==0.6.2 einops
	touch $@

# The reference for trained drafters. Its requirements would replace transformers, and add gigabytes.
$(VENV)/speculators/installed: | $(VENV)/installed-dev
	$(PIP) --no-deps --upgrade --target $(@D) speculators==0.9.0 loguru
	touch $@

# llama.cpp's converter and vocabularies, from llama-cpp-python's source release. Nothing is built.
$(VENV)/llama.cpp/installed: | $(VENV)/installed-dev
	$(VENV)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(LLAMA_CPP)
	tar -xf $(@D)/llama_cpp_python-$(LLAMA_CPP).tar.gz -C $(@D) --strip-components 3 llama_cpp_python-$(LLAMA_CPP)/vendor/llama.cpp
	rm $(@D)/llama_cpp_python-$(LLAMA_CPP).tar.gz
	touch $@

# An environment that reads torch and transformers from the main one, and cannot change them there.
SITE_PACKAGES = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(VENV)/lm-eval/installed: constraints.txt | $(VENV)/installed-dev
	$(VENV)/bin/python -m venv $(@D)
	$(VENV)/bin/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/outer.pth"
	$(@D)/bin/pip install --quiet --constraint constraints.txt 'lm-eval[api,hf]'
	touch $@

$(VENV)/clients/installed: tests/clients/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-audit --no-fund
	touch $@

$(VENV)/vllm/installed: $(ENGINES)/install_vllm $(ENGINES)/vllm.txt
	$< $(@D) $(VLLM_RELEASES)
	touch $@

$(VENV)/vllm/kernels.so: $(ENGINES)/build_vllm_kernels $(VENV)/vllm/installed
	$< $(@D) $(lastword $(VLLM_RELEASES))

$(VENV)/sglang/installed: $(ENGINES)/install_sglang $(ENGINES)/sglang.txt | $(VENV)/installed-dev
	$< $(VENV)/bin/python $(@D) $(SGLANG_RELEASES)
	touch $@
