"""Holds a policy against the script's own evaluation, and refuses one that plays otherwise.

The policy gets the observations of the script's episodes. Playing on its own, it would drift apart
from the first rounding error, and an environment that ignores its seed could not be checked at all.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from environments.adapters import Envs
from environments.adapters.base import Array
from environments.adapters.making import own_env
from environments.adapters.observations import has_mask, shows_mask
from plainrl.errors import one_line, user_error
from plainrl.play.policy import Network, Policy
from plainrl.play.recipe import OneGame
from plainrl.play.saved import Enough, Place, Saved, contained

EPISODES, STEPS = 50, 1000  # whichever comes first
TOLERANCE = 1e-3  # as a share of the largest value that the script gave


@dataclass
class Turn:
    episode: int
    step: int
    obs: Any
    mask: Any
    generator: torch.Tensor  # torch's state, from which a policy that samples will draw
    action: Any = None  # that the script then took


def record(saved: Saved) -> list[Turn]:
    """The start of the script's evaluation, as the user's environment saw it."""
    turns: list[Turn] = []
    modes: dict[torch.nn.Module, bool] = {}

    def note(action: Any, obs: Any, _score: float) -> None:
        env, last = saved.env, turns[-1] if turns else Turn(0, 0, None, None, torch.empty(0))
        if action is not None:
            last.action = np.array(action)
        modes.update({part: part.training for part in saved.agent.modules()})
        if len(turns) >= STEPS:
            raise Enough
        asks = not saved.is_vector and has_mask(env) and not shows_mask(env.observation_space)
        mask = deepcopy(env.get_wrapper_attr("action_masks")()) if asks else None
        place = (last.episode + 1, 0) if action is None else (last.episode, last.step + 1)
        turns.append(Turn(*place, deepcopy(obs), mask, torch.get_rng_state()))

    changes = dict(eval_episodes=EPISODES, eval_e=0)
    if hasattr(saved.script, "saved_policy") and hasattr(saved.args, "num_minibatches"):
        changes |= dict(num_envs=1, num_minibatches=1)  # or it plays 16 games side by side
    saved.play(note, False, **changes)
    for part, training in modes.items():  # as `evaluate` had them, for dropout and the like
        part.training = training
    return [turn for turn in turns if turn.action is not None]


def replay(policy: Policy, turns: list[Turn]) -> dict[str, Array]:
    """Each of the policy's outputs, at each turn."""
    outputs, hold = [], policy.recipe.skip_frames
    with torch.random.fork_rng(devices=[]):
        for turn in turns:
            if turn.step == 0:
                policy.reset()
            if turn.step % hold == 0:
                torch.set_rng_state(turn.generator)
                policy(turn.obs, turn.mask)
            outputs.append(policy.outputs)
    policy.reset()
    return {name: np.concatenate([x[name] for x in outputs]) for name in outputs[0]}


def difference(found: Array, expected: Array, turns: list[Turn], allowed: float = 0) -> str:
    """Where they first part, if they do in more than the `allowed` share of the turns."""
    if found.shape != expected.shape:
        return f"its shape is {found.shape[1:]}, where the script has {expected.shape[1:]}"
    # Masked log-probabilities are huge, and must not loosen the test for the others.
    scale = np.abs(np.where(expected > -1e8, expected, 0)).max(0) * (expected.dtype.kind == "f")
    close = np.isclose(found, expected, rtol=1e-6, atol=TOLERANCE * scale + 1e-6)
    wrong = np.flatnonzero(~close.reshape(len(turns), -1).all(1))
    if len(wrong) <= allowed * len(turns):
        return ""
    turn, values = turns[i := wrong[0]], f"{found[wrong[0]]}, where the script has {expected[i]}"
    where = f"{len(wrong)} of {len(turns)} steps, first at step {turn.step + 1}"
    return one_line(f"it differs at {where} of episode {turn.episode}: {values}")


def suspects(saved: Saved) -> str:
    """The likeliest cause: wrappers that a copy has added, which its user's environment lacks."""
    ours = "environments.", "gymnasium.wrappers.transform_observation.Flatten"
    kinds = [type(layer) for layer in saved.layers(object) if not saved.is_vector]
    names = [k.__name__ for k in kinds if not f"{k.__module__}.{k.__name__}".startswith(ours)]
    if names:
        return f"make_env adds {', '.join(names)}; give wrappers with --env-wrappers"
    return "all that `evaluate` and `make_env` do to an action must be in Agent.act or an Adapter"


def build(saved: Saved, network: Network, takes_mask: bool) -> Policy:
    env, recipe = saved.env, saved.recipe
    assert recipe
    for trained in (x for x in saved.given if isinstance(x, Envs)):
        recipe.env_state = [*trained.state_dict()["states"], {}][0]

    def script_s_env(render_mode: str | None = None) -> OneGame:
        args = replace(saved.args, capture_video=bool(render_mode))
        return OneGame(saved.script.make_envs(args, 1, evaluation=True), recipe.env_state)

    seen, actions = env.observation_space, env.action_space
    if saved.is_vector:
        seen = env.single_observation_space
        actions = own_env(saved.stack[0]).action_space if saved.stack else env.single_action_space
    make_env = script_s_env if recipe.needs_script else recipe.make
    has_state = hasattr(saved.agent, "initial_state")
    state = saved.agent.initial_state(1).detach().numpy() if has_state else None
    is_flat = not saved.is_vector
    return Policy(network.run, seen, actions, recipe, make_env, is_flat, takes_mask, state)


def checked_policy(run: Place, script: Place | None) -> tuple[Policy, Network, list[Turn]]:
    with contained():
        saved = Saved(run, script, [])
        turns = record(saved)
        network = Network(saved)
        policy = build(saved, network, takes_mask=turns[0].mask is not None)
        expected = np.array([turn.action for turn in turns])
        for buttons in network.adapters if saved.is_vector else ():
            expected = buttons.decode(expected)
        problem = f"{run} would not play as its script evaluates it: {suspects(saved)}"
        with user_error(problem, Exception):
            if where := difference(replay(policy, turns)["action"], expected, turns):
                raise ValueError(where)
    return policy, network, turns
