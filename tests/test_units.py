"""Units make no difference: not those of an input, of a plane of an image, or of the rewards."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.odd_games import quiz
from tests.scripts import BDQ, DQN, NO_STEP, PPO, ROOT, SAC, TRPO, VEC, checkpoint

LEARNS = {
    PPO: "--num-envs 8 --num-steps 16 --update-epochs 4 --learning-rate 1e-3 --clip-coef 0.2 "
    "--network small --eval-actions likeliest --total-timesteps 1536",
    BDQ: "--batch-size 32 --train-frequency 2 --learning-rate 3e-3 --bins 3 --value-size 16 "
    "--advantage-size 16 --learning-starts 64 --buffer-size 999 --total-timesteps 600",
    TRPO: "--num-envs 4 --num-steps 64 --max-kl 0.1 --total-timesteps 1536",
    VEC: "--num-envs 4 --num-steps 32 --update-epochs 4 --total-timesteps 1536",
    SAC: "--batch-size 64 --train-frequency 2 --learning-rate 1e-2 --learning-starts 64 "
    "--buffer-size 999 --total-timesteps 800",
    DQN: "--batch-size 32 --learning-rate 1e-2 --learning-starts 64 --buffer-size 999 "
    "--total-timesteps 800",
}
EACH = pytest.mark.parametrize("script", LEARNS, ids=str)


class Signs(gym.Env):
    """Shows two signs beside a useless third input, each in its own units. One step pays `wage`
    if the action's side is the first sign, or the second where `reads_second`."""

    def __init__(self, kind, scales, offsets, wage, reads_second):
        self.kind, self.wage, self.answer = kind, wage, int(reads_second)
        self.scales, self.offsets = np.array(scales), np.array(offsets)
        shape = (6, 6, 3) if kind == "Image" else (3,)
        self.observation_space = spaces.Box(-np.inf, np.inf, shape)
        self.action_space = spaces.Box(-1, 1, (1,)) if kind == "Box" else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs = self.np_random.choice([-1, 1], 3)
        values = self.signs * self.np_random.uniform(0.5, 1, self.observation_space.shape)
        self.obs = np.float32(values * self.scales + self.offsets)
        return self.obs, {}

    def step(self, action):
        is_right = bool((np.ravel(action)[0] > 0) == (self.signs[self.answer] > 0))
        return self.obs.copy(), self.wage * is_right, True, False, {"is_success": is_right}


def train(script, run, env_id, *flags):
    flags = *LEARNS[script].split(), "--env-id", env_id, "--eval-episodes", 40, *flags
    return script.train_here(run, *flags)


@EACH
@pytest.mark.parametrize("seed", range(4))
def test_any_units_are_learned_from(script, run, seed):
    """The first two seeds take the ends of the range, and the others draw from it."""
    rng = np.random.default_rng(seed)
    sizes = [[1e-4, 1e6, 1e6, 1e6], [1e6, 1e-4, 1e-4, 1e-4]][seed] if seed < 2 else None
    *scales, wage = sizes or 10 ** rng.uniform(-4, 6, 4)
    offsets = np.zeros(3)
    if seed >= 2:  # the input that counts is moved, and not stretched
        scales[seed % 2], offsets[seed % 2] = 1, 1e6 if seed == 2 else -(10 ** rng.uniform(2, 6))
    gym.registry.pop("Signs-v0", None)
    keywords = dict(kind=script.kind, scales=scales, offsets=offsets, wage=wage)
    gym.register("Signs-v0", Signs, kwargs=keywords | {"reads_second": seed % 2})
    assert train(script, run, "Signs-v0", "--seed", seed)["info/is_success"] >= 0.95


def lamp(colour, side=40, size=20, dtype=np.uint8):
    picture = np.zeros((side, side, 3), dtype)
    picture[10 : 10 + size, 10 : 10 + size] = colour
    return picture


@pytest.mark.parametrize(
    "screens",
    [
        [lamp((255, 0, 0)), lamp((0, 76, 0))],
        [lamp((1, 0, 0)), lamp((0, 0, 1))],
        [lamp((1, 0, 0), 300, 1), lamp((0, 0, 1), 300, 1)],
        [lamp(0.1, dtype=np.float32), lamp(0.4, dtype=np.float32)],
    ],
    ids=["equally bright", "faint", "faint and tiny", "dimmer than its bounds"],
)
def test_pictures_that_differ_reach_the_network_different(screens):
    space = spaces.Box(0, 255, screens[0].shape, screens[0].dtype.type)
    args = PPO.args("--env-id", quiz(space, spaces.Discrete(2), screens, None))
    envs = PPO.module.make_envs(args, 16)
    agent = PPO.module.Agent(envs, args, torch.device("cpu"))
    obs = torch.from_numpy(envs.reset(seed=list(range(16)))[0])
    agent.obs_normalizer.update(obs)
    first, second = agent.inputs(obs).float().unique(dim=0)
    assert (first - second).abs().max() > 1


def test_rare_codes_of_a_grid_stay_apart():
    normalizer = PPO.module.PixelNormalizer((1, 1, 1), PPO.module.Args.obs_floor)
    codes = torch.cat([torch.zeros(10_000), torch.arange(1.0, 11)]).view(-1, 1, 1, 1)
    normalizer.update(codes)
    assert normalizer(codes[-11:].clone()).flatten().diff().min() > 0.4


@EACH
def test_fine_tuning_starts_from_the_saved_policy_whatever_the_bounds(script, run, tmp_path):
    def played(bound, *flags):
        shape, actions = (2, 2) if script is PPO else (1,), []
        screens = [np.full(shape, x, np.float32) for x in (2, 8)]
        levers = spaces.Box(-bound, bound, (1,)) if script.kind == "Box" else spaces.Discrete(2)

        def pay(i, action):
            actions.append(np.ravel(action)[0])
            return (actions[-1] > 0) == i

        env_id = quiz(spaces.Box(0, bound, shape), levers, screens, pay)
        score = train(script, tmp_path / str(bound), env_id, "--gamma", 0, *flags)
        return score["eval_return_mean"], np.clip(actions[-200:], -15, 15).tolist()

    before = played(15)
    assert before[0] == 5 and played(2000, "--init-from", tmp_path / "15", *NO_STEP) == before


def test_the_cleaner_is_fine_tuned_with_its_normaliser(run):
    flags = "--init-from", ROOT / "agents/cleaner", "--env-id", "DirtFactory-v0", "--run-dir", run
    assert DQN.run(*flags, *NO_STEP, "--eval-episodes", 3).result["eval_return_mean"] > 65


@pytest.mark.parametrize(
    ("script", "preset"), [(BDQ, "paper"), (BDQ, "tianshou"), (DQN, "plain")], ids=str
)
def test_a_preset_that_names_a_source_has_no_normaliser(script, run, preset):
    script.train_here(run, "--preset", preset, steps=16)
    assert not any("normalizer" in name for name in checkpoint(run)["agent"])


@pytest.mark.parametrize("sides", [(1, 1), (8, 1), (2, 2), (1, 8), (5, 3)], ids=str)
def test_a_narrow_grid_gets_right_gradients_in_bfloat16(sides):
    trunk = PPO.module.make_trunk((4, *sides), PPO.module.Args())
    trunk.to(memory_format=torch.channels_last)
    images, gradients = torch.randn(32, 4, *sides), []
    for is_mixed in False, True:
        with torch.autocast("cpu", torch.bfloat16, is_mixed):
            loss = trunk(images).float().square().mean()
        parts = torch.autograd.grad(loss, list(trunk.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert (gradients[0] - gradients[1]).norm() < 0.2 * gradients[0].norm()
