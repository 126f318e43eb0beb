"""Ordinary edits do what they say. Each is made in the text of a copy, above its footer."""

import json

import pytest
import torch

import plainrl
from tests.games import Counter
from tests.scripts import BDQ, DQN, HIVE, NO_STEP, PPO, SAC, TRPO, VEC, checkpoint, curve, same

# The swarm's PPO is PPO's.
ALONE = pytest.mark.parametrize("script", [PPO, VEC, SAC, BDQ, TRPO, DQN], ids=str)
LOOP = "            if args.anneal_lr:\n"  # the first line that every loop has
START = "        run.start("
PARTS = "optimizer=optimizer"
END_OF_AGENT = {PPO: "        self.device, self.dtype =", DQN: "        self.to(device)"}
END_OF_AGENT |= {BDQ: "        self.to(device)", TRPO: "        self.eval()"}
END_OF_AGENT |= {SAC: "        self.to(device)", VEC: "        self.to(device)"}


def before(line, new, indent=8):
    return line, "".join(f"{' ' * indent}{text}\n" for text in new.split("\n")) + line


def in_loop(new):
    return before(LOOP, new, 12)


def saved_too(*names):
    return PARTS, ", ".join([PARTS, *(f"{name}={name}" for name in names)])


@pytest.fixture
def weights_after(tmp_path):
    """Trains a new run, or goes on with the one of that name. Gives the agent's state."""

    def train(script, name, *flags, steps=64):
        script.train_here(tmp_path / name, "--eval-episodes", 0, *flags, game="Match", steps=steps)
        return checkpoint(tmp_path / name)["agent"]

    return train


def moved(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


SCHEDULED = [
    (PPO, "clip_coef", 1e-4, ""),
    (PPO, "gamma", 0.5, "--env-id tests.games:CounterImage-v0"),
    (HIVE, "target_batch_size", 32, "--mode gradients"),
    (VEC, "ent_coef", 0.5, ""),
    (SAC, "target_entropy", 5.0, ""),
    (SAC, "n_step", 1, "--env-id tests.games:CounterBox-v0"),
    (BDQ, "batch_size", 4, ""),
    (BDQ, "priority_alpha", 0.1, "--prioritized-replay"),
    (BDQ, "n_step", 1, "--env-id tests.games:CounterBox-v0"),
    (TRPO, "fail_reward", -5.0, "--env-id tests.games:CounterBox-v0"),
    (TRPO, "max_kl", 0.001, ""),
    (DQN, "reg_weight", 0.5, ""),
    (DQN, "gamma", 0.5, "--env-id tests.games:CounterDiscrete-v0 --n-step 3"),
]


@pytest.mark.parametrize(("script", "name", "value", "others"), SCHEDULED, ids=str)
def test_a_setting_that_is_replaced_in_the_loop_acts(
    script, weights_after, tmp_path, name, value, others
):
    first = "            now = scheduled(" if script in (SAC, TRPO) else LOOP
    idea = script.copy(tmp_path, before(first, f"args = replace(args, {name}={value})", 12))
    plain = weights_after(script, "plain", *others.split())
    typed = weights_after(script, "typed", *others.split(), f"--{name}", value)
    scheduled = weights_after(idea, "scheduled", *others.split())
    assert same(scheduled, typed) and not same(scheduled, plain)


@pytest.mark.parametrize("script", [VEC, SAC, BDQ, TRPO, DQN], ids=str)
def test_a_wrapper_in_make_env_changes_the_learner_s_reward_and_not_the_score(
    script, run, tmp_path
):
    last = {
        VEC: "        if isinstance(env.action_space",
        SAC: "        if not adapters.is_bounded",
        BDQ: "    has_choices =",
        TRPO: "    if args.mirror_frames:",
        DQN: "    return adapters.T",
    }
    wrapped = "env = gym.wrappers.NormalizeReward(env)"
    idea = script.copy(tmp_path, before(last[script], wrapped, 8 if script in (VEC, SAC) else 4))
    assert idea.train_here(run)["eval_returns"] == [10, 10]
    assert curve(run, "charts/episodic_return")[1] == [10] * 16
    script.train_here(tmp_path / "plain")
    assert not same(checkpoint(run)["agent"], checkpoint(tmp_path / "plain")["agent"])


@pytest.mark.parametrize("agent", ["trpo", "ppo"])
def test_an_encoder_added_to_trpo_s_agent_is_trained(weights_after, tmp_path, agent):
    idea = TRPO.copy(
        tmp_path,
        before("        self.eval()", "self.a = nn.Linear(3, 3)\nself.b = nn.Linear(3, 3)"),
        ("self.actor(self.inputs(obs))", "self.actor(self.a(self.inputs(obs)))"),
        ("self.critic(self.inputs(obs))", "self.critic(self.b(self.inputs(obs)))"),
    )
    early = weights_after(idea, "run", "--agent", agent, steps=32)
    assert {"a.weight", "b.weight"} <= moved(early, weights_after(idea, "run", steps=96))


@ALONE
def test_a_new_optimiser_in_the_loop_is_annealed_logged_and_saved(script, weights_after, tmp_path):
    new = "if run.step == 16:\n    optimizer = torch.optim.RMSprop(agent.parameters(), 0.004)"
    weights_after(script.copy(tmp_path, in_loop(new)), "run", "--anneal-lr")
    rates = curve(tmp_path / "run", "charts/learning_rate")[1]
    assert 0.004 > rates[1] > rates[2] > rates[3] and rates[1] > 0.002
    saved = checkpoint(tmp_path / "run")["optimizer"]
    assert "square_avg" in next(iter(saved["state"].values()))
    assert saved["param_groups"][0]["lr"] == pytest.approx(rates[3])


@ALONE
@pytest.mark.parametrize("parts", [["second"], ["second", "log_alpha"]], ids=str)
def test_a_second_optimiser_and_a_learned_temperature_go_on_in_a_resume(
    script, weights_after, tmp_path, parts
):
    made = "log_alpha = torch.zeros((), requires_grad=True)\n"
    made += "second = torch.optim.SGD([log_alpha], args.alpha_lr, momentum=1e-9)"
    used = "second.zero_grad()\nlog_alpha.backward()\nsecond.step()"
    idea = script.copy(
        tmp_path,
        ("    learning_rate: Positive", "    alpha_lr: Positive = 0.5\n    main_lr: Positive"),
        ("args.learning_rate", "args.main_lr"),
        before(START, made),
        in_loop(used),
        saved_too(*parts),
    )
    temperatures = []
    for steps in 32, 64:
        weights_after(idea, "run", steps=steps)
        temperatures.append(checkpoint(tmp_path / "run")["second"]["weights"][0].item())
    assert temperatures[0] <= -1 and temperatures[1] == pytest.approx(2 * temperatures[0])


@pytest.mark.parametrize(
    ("script", "layer"),
    [(PPO, "nn.ReLU(inplace=True)"), (BDQ, "nn.ReLU(inplace=True)"), (DQN, "nn.LeakyReLU()")],
    ids=str,
)
def test_a_new_flag_for_the_network_travels_with_init_from(script, run, tmp_path, layer):
    edits = [
        before("    seed: Whole", "tanh: bool = False", 4),
        (layer, f"nn.Tanh() if TANH else {layer}"),
    ]
    edits.append(before("    with Run(args)", "global TANH\nTANH = args.tanh", 4))
    idea = script.copy(tmp_path, *edits)
    idea.train_here(run, "--tanh", "--eval-episodes", 0, steps=16)
    idea.run("--init-from", run, "--run-dir", tmp_path / "new", *NO_STEP)
    assert json.loads((tmp_path / "new/config.json").read_text())["tanh"] is True
    script.run("--init-from", run).assert_refused("tanh", "script.py")


@ALONE
def test_each_parameter_group_is_zeroed_clipped_and_annealed(script, weights_after, tmp_path):
    def with_two_groups(ratio):
        split = "group = optimizer.param_groups[0]\n"
        split += "group['params'], rest = group['params'][:2], group['params'][2:]\n"
        split += f"optimizer.add_param_group(dict(params=rest, lr={ratio} * args.learning_rate))"
        return script.copy(tmp_path, before(START, split))

    flags = ["--anneal-lr"] if script is SAC else ["--anneal-lr", "--max-grad-norm", 0.01]
    assert same(
        weights_after(with_two_groups(1), "two", *flags), weights_after(script, "one", *flags)
    )
    idea = with_two_groups(0.1)
    for steps in 64, 96:
        weights_after(idea, "slower", "--anneal-lr", steps=steps)
        first, second = checkpoint(tmp_path / "slower")["optimizer"]["param_groups"]
        logged = curve(tmp_path / "slower", "charts/learning_rate")[1][-1]
        assert (first["lr"], second["lr"]) == pytest.approx((logged, 0.1 * logged))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (PPO, ""),
        (VEC, ""),
        (SAC, ""),
        (BDQ, ""),
        (DQN, ""),
        (TRPO, ""),
        (TRPO, "--agent ppo"),
        (HIVE, "--mode gradients"),
    ],
    ids=str,
)
def test_a_frozen_layer_stays_and_the_rest_learns(script, weights_after, tmp_path, flags):
    layer = "actor.0" if script in (VEC, SAC, TRPO) else "trunk.0"
    freeze = f"self.get_submodule('{layer}').requires_grad_(False)"
    idea = script.copy(tmp_path, before(END_OF_AGENT.get(script, "        self.eval()"), freeze))
    early = weights_after(idea, "run", *flags.split(), steps=32)
    late = weights_after(idea, "run", *flags.split(), steps=64)
    weights = {name for name in early if name.endswith(("weight", "bias"))}
    assert weights - moved(early, late) == {f"{layer}.weight", f"{layer}.bias"}


@ALONE
def test_batch_norm_and_dropout_train_evaluate_and_export(script, run, tmp_path):
    layers = "self.actor" if script in (VEC, SAC, TRPO) else "self.trunk"
    norm = "nn.BatchNorm2d(32)" if script is PPO else f"nn.BatchNorm1d({layers}[0].out_features)"
    added = f"{layers}.insert(1, {norm})\n{layers}.insert(2, nn.Dropout(0.5))"
    idea = script.copy(tmp_path, before(END_OF_AGENT[script], added))
    flags = {PPO: ["--eval-actions", "likeliest"], TRPO: ["--agent", "ppo"]}.get(script, [])
    trained = idea.train_here(run, *flags, "--eval-episodes", 20, game="Match")
    assert checkpoint(run)["agent"][f"{layers[5:]}.1.running_mean"].any()
    assert idea.run("--evaluate", run).result["eval_returns"] == trained["eval_returns"]

    policy = plainrl.load_policy(run)
    obs, _ = policy.make_env().reset(seed=0)
    assert len({str(policy(obs)) for _ in range(20)}) == 1  # dropout is off


@ALONE
def test_zero_grad_after_each_step_changes_nothing(script, weights_after, tmp_path):
    hook = "optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())"
    idea = script.copy(tmp_path, before(START, hook))
    assert same(weights_after(idea, "zeroed"), weights_after(script, "plain"))


@pytest.mark.parametrize(
    ("script", "kind", "argument"),
    [
        *((script, "ExponentialLR(optimizer, 0.5)", "") for script in (PPO, BDQ, TRPO, DQN)),
        (DQN, "LambdaLR(optimizer, lambda count: 0.5**count)", ""),
        (DQN, "ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=1, eps=0)", "1"),
    ],
    ids=str,
)
def test_a_torch_scheduler_sets_the_rate_across_a_resume(
    script, weights_after, tmp_path, kind, argument
):
    idea = script.copy(
        tmp_path,
        before(START, f"scheduler = torch.optim.lr_scheduler.{kind}"),
        in_loop(f"if run.step and run.step % 16 == 0:\n    scheduler.step({argument})"),
        saved_too("scheduler"),
    )
    for steps in 32, 64:
        weights_after(idea, "run", "--learning-rate", 0.008, "--no-anneal-lr", steps=steps)
    rates = curve(tmp_path / "run", "charts/learning_rate")[1]
    assert rates == pytest.approx([0.008, 0.004, 0.002, 0.001])


@pytest.mark.parametrize("script", [PPO, TRPO], ids=str)
def test_changed_advantages_leave_the_critic_s_target_alone(script, weights_after, monkeypatch):
    def changed(*arguments):
        advantages, returns = estimate(*arguments)
        return 5 - 3 * advantages, returns

    flags = "--max-grad-norm", "None", *["--no-shared-trunk"] * (script is PPO)
    plain = weights_after(script, "plain", *flags, steps=16)
    estimate = script.module.estimate_advantages
    monkeypatch.setattr(script.module, "estimate_advantages", changed)
    names = moved(plain, weights_after(script, "changed", *flags, steps=16))
    assert any("actor" in name for name in names) and not any("critic" in name for name in names)


@pytest.mark.parametrize("normalize_obs", [False, True])
def test_float_observations_are_left_as_they_were(normalize_obs):
    args = PPO.module.Args(normalize_obs=normalize_obs, network="small", precision="float32")
    agent = PPO.module.Agent(PPO.module.make_envs(args, 1), args, torch.device("cpu"))
    pixels = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8)
    floats = pixels.float()
    if normalize_obs:
        agent.obs_normalizer.update(floats)
    torch.testing.assert_close(agent(floats), agent(pixels))
    assert torch.equal(floats, pixels.float())


def test_an_edit_of_act_is_what_is_evaluated(script, run, monkeypatch):
    def pushes_right(agent, obs, **options):
        chosen = act(agent, obs, **options)
        if isinstance(chosen, tuple):
            return torch.ones_like(chosen[0]), *chosen[1:]
        return torch.ones_like(chosen)

    act, sides = script.module.Agent.act, []
    script.train_here(run, "--eval-episodes", 0, steps=16)
    monkeypatch.setattr(script.module.Agent, "act", pushes_right)
    monkeypatch.setattr(Counter, "play", lambda _, right: sides.append(right) or (0, True, False))
    script.module.evaluate_saved(run, script.args("--evaluate", run, "--eval-episodes", 20))
    assert len(sides) >= 20 and all(sides)
