"""Ordinary edits do what they say. Each is made through the script's own functions and classes."""

import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.games import Counter
from tests.scripts import BDQ, DQN, HIVE, PPO, TRPO, checkpoint, curve, same

LOSS = {PPO: "ppo_loss", HIVE: "ppo_loss", BDQ: "td_loss", TRPO: "value_loss", DQN: "dqn_loss"}


@pytest.fixture
def weights_after(script, tmp_path):
    """Trains a new run, or goes on with the one of that name. Gives the agent's state."""

    def train(name, *flags, steps=64):
        flags = "--eval-episodes", 0, *flags
        script.train_here(tmp_path / name, *flags, game="Match", steps=steps)
        return checkpoint(tmp_path / name)["agent"]

    return train


@pytest.fixture
def swap_optimizer(script, monkeypatch):
    """Call it with a function of the weights, the rate, and the script's own way to make one."""

    def swap(make):
        def stand_in_for(kind):
            def call(weights, rate, **options):
                return make(list(weights), rate, lambda groups: kind(groups, rate, **options))

            return call

        name = "AdamW" if script in (DQN, PPO, HIVE) else "Adam"
        monkeypatch.setattr(script.module, name, stand_in_for(getattr(torch.optim, name)))

    return swap


def after_init(monkeypatch, kind, edit):
    original = kind.__init__

    def init(self, *arguments, **options):
        original(self, *arguments, **options)
        edit(self)

    monkeypatch.setattr(kind, "__init__", init)


def moved(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


SCHEDULED = [
    *((script, "--learning-rate", 0.01, "") for script in LOSS),
    (PPO, "--clip-coef", 1e-4, ""),
    (PPO, "--gamma", 0.5, "--env-id tests.games:CounterImage-v0"),
    (HIVE, "--clip-coef", 1e-4, ""),
    (HIVE, "--target-batch-size", 32, "--mode gradients"),
    (BDQ, "--batch-size", 4, ""),
    (BDQ, "--priority-alpha", 0.1, "--prioritized-replay"),
    (BDQ, "--n-step", 1, ""),
    (TRPO, "--fail-reward", -5.0, "--env-id tests.games:CounterBox-v0"),
    (TRPO, "--max-kl", 0.001, ""),
    (DQN, "--reg-weight", 0.5, ""),
    (DQN, "--gamma", 0.5, "--env-id tests.games:CounterDiscrete-v0 --n-step 3"),
]


@pytest.mark.parametrize(("script", "flag", "value", "others"), SCHEDULED, ids=str)
def test_a_setting_that_is_replaced_in_the_loop_acts(script, weights_after, flag, value, others):
    def rebind(frame, _event, _detail):  # as if train() had the line `args = replace(args, ...)`
        local = frame.f_locals
        if "run" in local:
            local["args"] = replace(local["args"], **{flag[2:].replace("-", "_"): value})
        return rebind

    plain = weights_after("plain", *others.split())
    typed = weights_after("typed", *others.split(), flag, value)
    sys.settrace(lambda frame, *_: rebind if frame.f_code is script.module.train.__code__ else None)
    try:
        scheduled = weights_after("scheduled", *others.split())
    finally:
        sys.settrace(None)
    assert same(scheduled, typed) and not same(scheduled, plain)


def test_each_parameter_group_is_zeroed_clipped_and_annealed(
    script, weights_after, swap_optimizer, tmp_path
):
    def two_groups(weights, rate, own):
        return own([{"params": weights[:2]}, {"params": weights[2:], "lr": ratio * rate}])

    plain, ratio = weights_after("one", "--max-grad-norm", 0.01), 1
    swap_optimizer(two_groups)
    assert same(weights_after("two", "--max-grad-norm", 0.01), plain)
    ratio = 0.1
    for steps in (64, 96):
        weights_after("slower", steps=steps)
        first, second = checkpoint(tmp_path / "slower")["optimizer"]["param_groups"]
        logged = curve(tmp_path / "slower", "charts/learning_rate")[1][-1]
        assert (first["lr"], second["lr"]) == pytest.approx((logged, 0.1 * logged))


@pytest.mark.parametrize(
    ("script", "flags"),
    [*((s, "") for s in LOSS), (TRPO, "--agent ppo"), (HIVE, "--mode gradients")],
    ids=str,
)
def test_a_frozen_layer_stays_and_the_rest_learns(script, weights_after, monkeypatch, flags):
    layer = "actor.0" if script is TRPO else "trunk.0"
    after_init(
        monkeypatch, script.module.Agent, lambda a: a.get_submodule(layer).requires_grad_(False)
    )
    early = weights_after("run", *flags.split(), steps=32)
    late = weights_after("run", *flags.split(), steps=64)
    weights = {name for name in early if name.endswith(("weight", "bias"))}
    assert weights - moved(early, late) == {f"{layer}.weight", f"{layer}.bias"}


def test_zero_grad_in_the_update_changes_nothing(script, weights_after, swap_optimizer):
    def zeroing(weights, rate, own):
        optimizer = own(weights)
        optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
        return optimizer

    plain = weights_after("plain")
    swap_optimizer(zeroing)
    assert same(weights_after("zeroed"), plain)


@pytest.mark.parametrize(
    ("script", "kind"),
    [*((s, "ExponentialLR") for s in LOSS), (DQN, "LambdaLR"), (DQN, "ReduceLROnPlateau")],
    ids=str,
)
def test_a_torch_scheduler_sets_the_rate_across_a_resume(
    script, weights_after, monkeypatch, tmp_path, kind
):
    settings = {
        "ExponentialLR": dict(gamma=0.5),
        "LambdaLR": dict(lr_lambda=lambda count: 0.5**count),
        "ReduceLROnPlateau": dict(factor=0.5, patience=0, threshold=1, eps=0),
    }[kind]
    start, log = script.module.Run.__init__, script.module.Run.log

    def start_with_scheduler(run, args, **parts):
        scheduler = getattr(torch.optim.lr_scheduler, kind)(parts["optimizer"], **settings)
        start(run, args, scheduler=scheduler, **parts)

    def log_and_step(run, scalars):
        log(run, scalars)
        run.parts["scheduler"].step(*[1.0] * (kind == "ReduceLROnPlateau"))

    monkeypatch.setattr(script.module.Run, "__init__", start_with_scheduler)
    monkeypatch.setattr(script.module.Run, "log", log_and_step)
    for steps in (32, 64):
        weights_after("run", "--learning-rate", 0.008, steps=steps)
    rates = curve(tmp_path / "run", "charts/learning_rate")[1]
    assert rates == pytest.approx([0.008, 0.004, 0.002, 0.001])


def test_another_optimiser_and_a_network_with_its_own_loss_train_and_resume(
    script, weights_after, swap_optimizer, monkeypatch, tmp_path
):
    def with_extra(weights, rate, own):
        networks.append(nn.Linear(1, 1))
        nn.init.ones_(networks[-1].bias)
        return torch.optim.RMSprop([*weights, *networks[-1].parameters()], rate)

    def loss_with_extra(*arguments):
        result, extra = loss(*arguments), networks[-1].bias.square().sum()
        if isinstance(result, dict):
            return result | {"loss": result["loss"] + extra}
        return result + extra if script is TRPO else (result[0] + extra, *result[1:])

    networks, loss, start = [], getattr(script.module, LOSS[script]), script.module.Run.__init__
    swap_optimizer(with_extra)
    monkeypatch.setattr(script.module, LOSS[script], loss_with_extra)
    monkeypatch.setattr(
        script.module.Run, "__init__", lambda r, a, **parts: start(r, a, aux=networks[-1], **parts)
    )
    saved = []
    for steps in (64, 80):
        weights_after("run", steps=steps)
        saved.append(checkpoint(tmp_path / "run"))
    assert saved[1]["aux"]["bias"] < saved[0]["aux"]["bias"] < 1
    states = [each["optimizer"]["state"][0] for each in saved]
    assert "square_avg" in states[0] and states[1]["step"] > states[0]["step"]


@pytest.mark.parametrize("script", [PPO, HIVE, TRPO], ids=str)
def test_changed_advantages_leave_the_critic_s_target_alone(script, weights_after, monkeypatch):
    def changed(*arguments):
        advantages, returns = estimate(*arguments)
        return 5 - 3 * advantages, returns

    flags = "--max-grad-norm", "None", *["--no-shared-trunk"] * (script is not TRPO)
    plain, estimate = weights_after("plain", *flags, steps=16), script.module.estimate_advantages
    monkeypatch.setattr(script.module, "estimate_advantages", changed)
    names = moved(plain, weights_after("changed", *flags, steps=16))
    assert any("actor" in name for name in names) and not any("critic" in name for name in names)


@pytest.mark.parametrize("script", [PPO, HIVE], ids=str)
@pytest.mark.parametrize("normalize_obs", [False, True])
def test_float_observations_are_left_as_they_were(script, normalize_obs):
    args = script.module.Args(normalize_obs=normalize_obs, network="small", precision="float32")
    agent = script.module.Agent(script.module.make_envs(args, 1), args, torch.device("cpu"))
    pixels = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8)
    floats = pixels.float()
    torch.testing.assert_close(agent(floats), agent(pixels))
    assert torch.equal(floats, pixels.float())


def test_an_edit_of_act_is_what_is_evaluated(script, run, monkeypatch):
    def pushes_right(agent, obs):
        chosen = act(agent, obs)
        if isinstance(chosen, tuple):
            return torch.ones_like(chosen[0]), *chosen[1:]
        return torch.full_like(chosen, 20 if script is BDQ else 1)

    act, sides = script.module.Agent.act, []
    script.train_here(run, "--eval-episodes", 0, steps=16)
    monkeypatch.setattr(script.module.Agent, "act", pushes_right)
    monkeypatch.setattr(Counter, "play", lambda _, right: sides.append(right) or (0, True, False))
    script.module.evaluate_saved(run, script.args("--evaluate", run, "--eval-episodes", 20))
    assert len(sides) >= 20 and all(sides)
