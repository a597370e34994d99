# Each target installs the system packages that it needs. `make help` lists them.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
INSTALL := scripts/install-packages
LAB := tests/lab/run-tests
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/trunkline/tools
WITH_DEBUG_BUILD := client/python/with-build $(TARGET)/debug
SEEDS ?= 0..50000
FAULT_SEEDS ?= 0..500
FUZZ_SECONDS ?= 60
# For test-quick: the unit tests that it skips, and the process tests that it runs.
SLOW_UNIT_TESTS := simulator::
QUICK_PROCESS_TESTS := compatibility:: no_service:: open_jobs:: restart::drain top::
# For test: parts of the names of the lab tests that it runs. test-long runs all of them.
SHORT_LAB_TESTS := srq_grows srq_exhaustion eager_rdma_starts idle_eager_ring are_negotiated registration_cache \
  abandoned_connections region_of_a_failed_send evicted_receiver atomic_is_applied_once conformance_ three_jobs fails_over_to_tcp
# For test-adapters: parts of the names of its tests.
PROFILE_TESTS := conformance_ no_data_loss fails_over stalled_ silent_loss pinned_memory_stays_within_8

.PHONY: bench build cluster-status deb demo demo-rdma footprint fuzz help lint resilience rpm scale soak soak-faults soak-simulator sweep test test-aarch64 test-adapters test-install test-long test-lossy-link test-pytorch test-pytorch-lab test-quick test-wheel time-rdma wheel
.NOTPARALLEL:

build: ## Build target/release/trunkline and the examples
	@$(INSTALL) build
	$(CARGO) build --locked --release --workspace --lib --bins --examples

deb: ## Build the Debian package, into target/release
	@$(INSTALL) build
	$(CARGO) build --locked --release --workspace --lib --bin trunkline
	deploy/debian/build $(TARGET)/release

rpm: ## Build the RPM, into target/release
	@$(INSTALL) rpm
	$(CARGO) build --locked --release --workspace --lib --bin trunkline
	deploy/rpm/build $(TARGET)/release

wheel: ## Build the Python package, with the command in it, into target/wheels
	@$(INSTALL) python
	$(TOOLS)/python/bin/python -m pip wheel --no-deps --wheel-dir $(TARGET)/wheels .

demo: build ## Run three jobs across two services, over RDMA if there is an adapter
	scripts/demo $(TARGET)/release

demo-rdma: build ## Run the demo on real verbs, in an emulated guest
	@$(INSTALL) lab
	tests/lab/rdma-lab scripts/demo $(TARGET)/release rdma

scale: build ## Join 32,768 endpoints through 85 services, and check an allreduce
	$(TARGET)/release/scale 32768 388

resilience: build ## Measure latency beside a flood, the pause at a restart, and shares by weight
	@$(INSTALL) bench
	tests/bench/targets $(TARGET)/release ^Resilience

soak: soak-simulator soak-faults ## Run both of the following

soak-faults: ## Inject faults into real processes on 500 seeds, or on FAULT_SEEDS=FIRST..END
	@$(INSTALL) build test
	$(CARGO) build --locked --workspace --lib --bins
	$(TARGET)/debug/fault_injection run $(FAULT_SEEDS)

soak-simulator: ## Run the simulator on many more seeds, or on SEEDS=FIRST..END
	@$(INSTALL) build
	SEEDS=$(SEEDS) $(CARGO) test --locked --workspace --lib simulator::invariants_hold

fuzz: ## Run each fuzz target for FUZZ_SECONDS; needs cargo-fuzz, whose options are FUZZ_FLAGS, and nightly
	@$(INSTALL) build
	test -e fuzz/Cargo.lock || cp Cargo.lock fuzz/
	for name in $(basename $(notdir $(wildcard fuzz/src/bin/*.rs))); do \
	  $(CARGO) +nightly fuzz run $(FUZZ_FLAGS) "$$name" -- -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

bench: build ## Measure MPI programs, the Rust library and Python beside their baselines, on an idle machine; ROWS=REGEX and RUNS=N choose
	@$(INSTALL) bench
	tests/bench/targets $(TARGET)/release "$$ROWS"

sweep: build ## Time every feature by size, ranks and jobs, and flag what is out of line; takes ROWS and RUNS
	@$(INSTALL) bench
	tests/bench/sweep $(TARGET)/release "$$ROWS"

footprint: build ## Measure one node's memory among 256 services; NODES and TRANSPORT change that
	$(TARGET)/release/footprint $(or $(NODES),256) $(or $(TRANSPORT),tcp)

cluster-status: build ## Time `status --hosts` over 255 services, some of them stopped; NODES changes that
	$(TARGET)/release/cluster_status $(or $(NODES),255)

test: ## Run the tests of units, docs, processes and launchers, the loom models, and a part of the RDMA lab's
	@$(INSTALL) build lab test
	$(CARGO) build --locked --workspace --lib --bins --examples --tests
	$(CARGO) test --locked --workspace
	$(WITH_DEBUG_BUILD) $(TOOLS)/python/bin/pytest -q client/python/tests --ignore client/python/tests/pytorch
	$(LAB) $(TARGET)/debug/lab-tests $(SHORT_LAB_TESTS)
	RUSTFLAGS="--cfg loom" $(CARGO) test --locked -p trunkline-proto --lib --target-dir $(TARGET)/loom models

test-long: ## Run the long process tests, all tests of the RDMA lab, and Open MPI in the lab
	@$(INSTALL) build lab test
	$(CARGO) build --locked --workspace --lib --bins --examples
	$(CARGO) test --locked --workspace --test all -- --ignored
	$(LAB) $(TARGET)/debug/lab-tests
	tests/mpi/in-lab $(TARGET)/debug/trunkline

test-pytorch: ## Run the PyTorch backend's tests, and PyTorch's own on it and on Gloo
	@$(INSTALL) pytorch
	$(CARGO) build --locked --workspace --lib --bins --examples
	$(WITH_DEBUG_BUILD) client/python/tests/pytorch/run $(TOOLS)/pytorch/bin/python

test-pytorch-lab: ## Run a PyTorch job, a cache transfer and an MPI job on one trunk in the RDMA lab
	@$(INSTALL) lab pytorch test
	$(CARGO) build --locked --workspace --lib --bins --examples
	tests/lab/mixed-jobs $(TARGET)/debug $(TOOLS)/pytorch/bin/python

test-wheel: wheel ## Train with the wheel, and with the package installed from git; slow
	@$(INSTALL) pytorch
	tests/install/python $(TOOLS)/pytorch/bin/python "$$(ls -t $(TARGET)/wheels/*.whl | head -1)"

test-quick: ## Run the unit tests without the simulator, and a few process tests; installs nothing
	$(CARGO) test --locked --workspace --lib --bins -- $(addprefix --skip ,$(SLOW_UNIT_TESTS))
	$(CARGO) test --locked --workspace --test all -- $(QUICK_PROCESS_TESTS)

test-aarch64: ## Cross-build for aarch64, and run the unit tests under qemu-user, and a job on 16 KiB pages
	@$(INSTALL) build aarch64
	tests/install/aarch64 $(TARGET)/aarch64

test-adapters: ## Run the lab's conformance and fault tests under every emulated adapter
	@$(INSTALL) build lab
	$(CARGO) build --locked --workspace --lib --bins
	for profiles in mlx5,irdma bnxt_re,mana strict,unplug; do \
	  $(LAB) $(TARGET)/debug/lab-tests --profiles $$profiles $(PROFILE_TESTS) || exit; \
	done

test-install: build ## Run and upgrade both packages under systemd and Slurm in the lab, and install from git; slow
	@$(INSTALL) lab test
	tests/install/build-next-release $(TARGET)/release $(TARGET)/next
	tests/install/package $(TARGET)/release $(TARGET)/next/release
	tests/install/from-git

test-lossy-link: ## Check that status names a Soft-RoCE link with 3% loss under an MPI job, in the RDMA lab
	@$(INSTALL) build lab test
	$(CARGO) build --locked --workspace --lib --bins
	tests/mpi/lossy-link $(TARGET)/debug/trunkline

time-rdma: build ## Measure RDMA in the emulated lab, beside UCX and perftest; takes ROWS and RUNS
	@$(INSTALL) bench lab
	tests/bench/rdma $(TARGET)/release "$$ROWS"
	test -n "$$ROWS" || $(LAB) $(TARGET)/release/lab-tests measure_

lint: ## Check formatting, clippy, shell scripts and Python
	@$(INSTALL) build lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	git grep -lzE '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs -0 shellcheck -x
	$(TOOLS)/python/bin/ruff format --check
	$(TOOLS)/python/bin/ruff check
	$(TOOLS)/python/bin/mypy

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 16
