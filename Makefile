PYTHON ?= python3
BIN := .venv/bin
SCRIPTS := ppo_atari.py ppo_vector.py sac_mujoco.py ppo_atari_hivemind.py bdq_bipedal.py trpo_mpi.py dqn_factory.py
CURVES := ppo_atari bdq_bipedal trpo_mpi dqn_switches

.PHONY: setup train test test-slow test-all lint bench figures footer recipes

setup: .venv/.basic

train: .venv/.basic
	$(BIN)/python ppo_atari.py $(ARGS)

test: .venv/.extras
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

# Swarm faults, OpenSim, installs, compiling and long learning.
test-slow: .venv/.extras
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

test-all: test test-slow

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.extras .venv-tianshou/.ready .venv-sbx/.ready
	$(BIN)/python benchmarks/speed.py $(ARGS)

# Repeats in the other scripts what you have changed in ppo_atari.py's footer since the last commit.
footer:
	@git show HEAD:ppo_atari.py | sed -n '/^# ---- The algorithm ends here/,$$p' > .footer
	@for script in $(filter-out ppo_atari.py,$(SCRIPTS)); do \
		sed -n '/^# ---- The algorithm ends here/,$$p' ppo_atari.py | diff -U2 .footer - \
			| patch --forward --no-backup-if-mismatch $$script; \
	done; rm .footer

# Carries the recipes over to today's scripts.
recipes: .venv/.basic
	$(BIN)/python -m recipes.refresh

figures: .venv/.extras
	@for name in $(CURVES); do \
		$(BIN)/plainrl report benchmarks/results/$$name.json --unfinished \
			--marks benchmarks/results/marks.json --plot docs/$$name.png || exit 1; \
	done
	$(BIN)/plainrl report benchmarks/results/ppo_atari_quick.json --marks benchmarks/results/marks.json \
		--plot docs/ppo_atari_quick.png --x both --label ppo_atari "plainrl, quick"
	$(BIN)/plainrl report benchmarks/results/dqn_thorough.json --marks benchmarks/results/marks.json \
		--plot docs/dqn_thorough.png --label num_agents=1 "one agent" --label num_agents=2 "two agents"
	$(BIN)/plainrl report benchmarks/results/learning_to_run.json --plot docs/learning_to_run.png \
		--label code=239bae93 "agents/runner" --label code=bd865687 "seed 1, 36M steps" \
		--label total_timesteps=10000000 "run-far"

.venv/.basic: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt -e .
	touch $@

.venv/.extras: .venv/.basic pyproject.toml
	$(BIN)/python -m pip install -r requirements.txt -e ".[hivemind,run,pettingzoo,track,plot,tune,slurm,export,bench,dev]"
	touch $@

# Tianshou has many dependencies of its own, so it is kept apart, on the same torch and Box2D.
.venv-tianshou/.ready: requirements.txt
	$(PYTHON) -m venv .venv-tianshou
	.venv-tianshou/bin/python -m pip install $$(grep -oE '^(torch|numpy|box2d|pygame-ce)==[0-9.]+' $<) tianshou==2.1.0
	touch $@

# So is SBX, which brings JAX.
.venv-sbx/.ready: requirements.txt
	$(PYTHON) -m venv .venv-sbx
	.venv-sbx/bin/python -m pip install $$(grep -oE '^(torch|numpy|gymnasium|mujoco|box2d|pygame-ce|imageio|tyro)==[0-9.]+' $<) \
		stable-baselines3==2.9.2 sbx-rl==0.28.0
	touch $@
