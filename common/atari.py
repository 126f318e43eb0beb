"""Atari games with the standard preprocessing (Mnih et al. 2015)."""

import importlib
from collections.abc import Mapping
from typing import Any, SupportsFloat

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_FRAMES = 108_000  # half an hour of play
# What a game's keywords can set. The C++ emulators lack the first two.
OPTIONS = {
    "mode": int,
    "difficulty": int,
    "full_action_space": bool,
    "repeat_action_probability": float | int,
    "frameskip": int,
    "max_num_frames_per_episode": int,
}


# ---- Ids and keywords ----


def find_spec(env_id: str) -> EnvSpec | None:
    """The registration that `env_id` names, or None if it is not of ale-py's emulator."""
    module, _, name = env_id.rpartition(":")
    try:
        importlib.import_module(module or "ale_py")
    except ModuleNotFoundError:
        return None  # gym.make words the complaint
    for spec in gym.registry.values():
        is_atari = spec.entry_point in ("ale_py.env:AtariEnv", "ale_py:AtariEnv", AtariEnv)
        if is_atari and "game" in spec.kwargs:
            nicknames = spec.name, f"{spec.name}NoFrameskip-v4", spec.kwargs["game"]
            if name == spec.id or name in nicknames:
                return spec
    return None


def find_rom(env_id: str) -> str | None:
    """The ROM that `env_id` names, or None if it is not one of ale-py's games."""
    spec = find_spec(env_id)
    return spec.kwargs["game"] if spec else None


def registered_options(spec: EnvSpec) -> dict[str, Any]:
    """The keywords of an id that a user registered. ale-py's own ids only name their game."""
    title = spec.kwargs["game"].title().replace("_", "")
    own_ids = [f"{title}{kind}-v{version}" for kind in ("", "NoFrameskip") for version in (0, 4)]
    if spec.id in (f"ALE/{title}-v5", *own_ids):
        return {"game": spec.kwargs["game"]}
    if spec.additional_wrappers:
        raise gym.error.Error("an Atari id cannot bring wrappers; name them with --env-wrappers")
    return spec.kwargs | {"max_episode_steps": spec.max_episode_steps}


def atari_options(
    env_id: str, keywords: Mapping[str, Any], sticky_actions: float
) -> dict[str, Any] | None:
    """The emulator's keywords, with "game" among them. None if `env_id` is not an Atari game."""
    spec = find_spec(env_id)
    if spec is None:
        return None
    registered = registered_options(spec)
    game = registered.pop("game")
    given = {name: x for name, x in {**registered, **keywords}.items() if x is not None}
    if given.get("obs_type") in ("rgb", "grayscale"):  # the preprocessing makes both grey
        del given["obs_type"]
    steps = given.pop("max_episode_steps", None)
    for name, value in given.items():
        if not isinstance(value, OPTIONS.get(name, ())):
            known = ", ".join([*OPTIONS, "max_episode_steps"])
            raise gym.error.Error(f"cannot honour {name}={value!r}; Atari's keywords are {known}")

    options: dict[str, Any] = {"game": game, "frameskip": 4}
    options["max_num_frames_per_episode"] = MAX_FRAMES
    options["repeat_action_probability"] = sticky_actions
    options.update(given)
    if sticky_actions and options["repeat_action_probability"] != sticky_actions:
        raise gym.error.Error("give only one of --sticky-actions and repeat_action_probability")
    if not 0 <= options["repeat_action_probability"] <= 1:
        raise gym.error.Error("repeat_action_probability must be from 0 to 1")
    for limit in (options["frameskip"], options["max_num_frames_per_episode"], steps):
        if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**31):
            raise gym.error.Error(f"frameskip and limits must be from 1 to 2**31, not {limit!r}")
    if steps:
        options["max_num_frames_per_episode"] = min(steps * options["frameskip"], 2**31 - 1)
    return options


def time_limit(options: Mapping[str, Any]) -> int:
    """In steps, rounded up."""
    return int(-(-options["max_num_frames_per_episode"] // options["frameskip"]))


# ---- Many games at once, in C++ ----


class AtariEnvs(VectorEnv[Array, Array, Array]):
    """Copies of a game, in ale-py's C++ emulators. `options` are from `atari_options`.

    Observations are (envs, 4, 84, 84) `uint8`, the last four frames. Rewards are the raw score.
    A game opens with up to 30 no-ops, and then FIRE, whatever is chosen. One that ends restarts
    within the same step. The info of a step has:

    - "final_obs": what the step led to, before any restart
    - "episode" and "_episode": as in Gymnasium, scores and lengths so far, and which are final
    - "life_lost": where the step took a life; the game goes on if there are more

    `serve` presses FIRE after a lost life too, so that a policy under evaluation cannot stall.
    `video` makes `render()[0]` a picture of the first game.
    """

    obs_shape = (4, 84, 84)

    def __init__(
        self,
        options: Mapping[str, Any],
        num_envs: int,
        serve: bool = False,
        video: bool = False,
        num_threads: int = 0,
    ) -> None:
        self.emulators = make_emulators(options, num_envs=num_envs, num_threads=num_threads)
        # The emulators cannot render, but they are deterministic: a twin in full colour that gets
        # the first one's seed and actions shows the same game.
        self.twin = None
        if video:
            self.twin = make_emulators(
                options, num_envs=1, stack_num=1, img_height=210, img_width=160, grayscale=False
            )
        buttons = self.emulators.ale.get_action_set()
        self.fire = buttons.index(ale_py.Action.FIRE) if ale_py.Action.FIRE in buttons else None
        self.options, self.serve = dict(options), serve
        self.num_envs, self.num_actions = num_envs, len(buttons)
        self.single_observation_space = self.emulators.single_observation_space
        self.single_action_space = self.emulators.single_action_space
        self.observation_space = self.emulators.observation_space
        self.action_space = self.emulators.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_fps": 15}
        self.time_limit = time_limit(options)
        self.spaces = (
            f"observations Box(0, 255, (84, 84), uint8), actions Choices({len(buttons)}, from 0)"
        )

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        """`seed` is a list, with one for each game."""
        if seed is None:
            seed = self.np_random.integers(2**31, size=self.num_envs)
        obs, info = self.emulators.reset(seed=np.array(seed))
        self.game_start = info["frame_number"] - info["episode_frame_number"]
        self.has_lives = info["lives"] > 0
        self.must_fire = np.ones(self.num_envs, dtype=bool)
        self.scores = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, dtype=int)
        if self.twin is not None:
            self.screen = self.twin.reset(seed=int(seed[0]))[0]
        return obs, info

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        if self.fire is not None:
            actions = np.where(self.must_fire, self.fire, actions)
        obs, rewards, lost, truncated, info = self.emulators.step(actions)
        # `lost` marks a lost life as well as a lost game. Only a new game begins on a new frame.
        game_start = info["frame_number"] - info["episode_frame_number"]
        is_over = game_start != self.game_start
        self.game_start = game_start
        self.must_fire = is_over | (lost & self.serve)

        final_obs = obs
        if is_over.any():
            final_obs = obs.copy()
            final_obs[is_over] = info["final_obs"][is_over]
        info["final_obs"] = final_obs
        info["episode"] = {"r": self.scores + rewards, "l": self.lengths + 1}
        info["_episode"] = is_over
        info["life_lost"] = lost & self.has_lives
        info["raw"] = [{}] * self.num_envs
        self.scores = np.where(is_over, 0, info["episode"]["r"])
        self.lengths = np.where(is_over, 0, info["episode"]["l"])

        if self.twin is not None:
            screen, _, _, _, twin_info = self.twin.step(actions[:1])
            self.screen = twin_info["final_obs"] if is_over[0] else screen
        return obs, rewards, lost & is_over, truncated, info

    def render(self) -> Any:
        return None if self.twin is None else (self.screen[0, 0],)

    def state_dict(self) -> dict[str, Any]:
        return {"spaces": self.spaces}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Other spaces are refused if `strict`."""
        if strict and state["spaces"] != self.spaces:
            problem = f"it was trained with {state['spaces']}, but these are {self.spaces}"
            raise gym.error.Error(f"{problem}; restore them, or train on with --init-from")
        if state.get("copies"):
            raise gym.error.Error("its wrappers have state, so --env-wrappers must keep them")


def make_emulators(options: Mapping[str, Any], **settings: Any) -> Any:
    return AtariVectorEnv(
        autoreset_mode=AutoresetMode.SAME_STEP,
        noop_max=31,  # exclusive
        use_fire_reset=False,  # it fires before the no-ops, which then cannot vary the serve
        maxpool=options["frameskip"] > 1,
        life_loss_info=True,  # not episodic_life, which restarts the game at each lost life
        reward_clipping=False,  # it would hide the score from the logs
        **options,
        **settings,
    )


# ---- One game, in Python: slower, but it takes modes and wrappers ----


def needs_python(options: Mapping[str, Any]) -> bool:
    return "mode" in options or "difficulty" in options


def make_atari_game(options: Mapping[str, Any], serve: bool, video: bool) -> gym.Env[Any, Any]:
    """One game as `AtariEnvs` plays it, but its grey 84 x 84 frames are not stacked yet."""
    each_frame = {**options, "frameskip": 1, "render_mode": "rgb_array" if video else None}
    try:
        game = AtariEnv(obs_type="grayscale", **each_frame)
    except (RuntimeError, TypeError) as error:
        raise gym.error.Error(f"the game lacks that mode or difficulty: {error}") from error
    no_ops = 30 if game.get_action_meanings()[0] == "NOOP" else 0  # Backgammon has none
    env = gym.wrappers.AtariPreprocessing(game, noop_max=no_ops, frame_skip=options["frameskip"])
    return Fire(env, serve, time_limit(options))


class Fire(gym.Wrapper[Array, int, Array, int]):
    """Makes the first action of a game FIRE, and with `serve` the first of each life."""

    def __init__(self, env: gym.Env[Any, Any], serve: bool, max_episode_steps: int) -> None:
        super().__init__(env)
        assert isinstance(env.unwrapped, AtariEnv)
        buttons = env.unwrapped.get_action_meanings()
        self.fire = buttons.index("FIRE") if "FIRE" in buttons else None
        self.serve, self.max_episode_steps = serve, max_episode_steps
        self.lives = env.unwrapped.ale.lives
        self.metadata = env.metadata | {"render_fps": 15}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        self.must_fire = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: int) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        lives = self.lives()
        if self.must_fire and self.fire is not None:
            action = self.fire
        outcome = self.env.step(action)
        self.must_fire = self.serve and self.lives() < lives
        return outcome
