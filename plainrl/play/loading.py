"""Makes a policy of a saved run, and refuses one that plays otherwise than the script evaluates."""

from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from environments.adapters import Flat, Hold
from environments.adapters.base import Adapter, Env, find, layers
from environments.adapters.own import Own
from environments.adapters.state import stateful_layers
from environments.symmetry import Alternate
from plainrl.errors import UserError, user_error
from plainrl.play.policy import Network, Policy
from plainrl.play.recipe import OneGame, Recipe, buttons_of, first_copy
from plainrl.play.saved import Saved
from plainrl.play.verify import EPISODES, Recorder, Turn, difference, replay


def added_layers(envs: Any) -> list[Any]:
    """The wrappers that the script has put over its user's environment, from the outside in."""
    copy = first_copy(envs)
    return list(takewhile(lambda x: not isinstance(x, Own), layers(copy.env))) if copy else []


def first_of(kind: type, added: list[Any]) -> Any:
    return next((layer for layer in added if isinstance(layer, kind)), None)


def recipe_of(envs: Any, args: Any) -> Recipe:
    """Call it before they play, which may change their state."""
    copy = first_copy(envs)
    if copy is None:
        return Recipe(args.env_id, args.env_kwargs, [])
    own = find(copy.env, Own)
    assert own
    recipe = Recipe(own.env_id or args.env_id, own.keywords, own.wrappers)
    if names := stateful_layers(own):
        state = copy.get_state()
        recipe.env_state = {key: {x: state[key][x] for x in names} for key in ("layers", "first")}
        recipe.env_state["env"] = state["env"]
    return recipe


def build_of(envs: Any) -> list[object]:
    """What tells two ways of making one game apart."""
    kinds = [type(layer) for layer in (envs, *added_layers(envs))]
    return [*kinds, envs.single_observation_space, getattr(envs, "options", None)]


def usual_build(recipe: Recipe) -> list[object]:
    try:
        with closing(recipe.make_frames(recipe.env_kwargs, set(), video=False)) as envs:
            return build_of(envs)
    except gym.error.Error:
        return []


def flat_policy(network: Network, envs: Any, recipe: Recipe, state: Any) -> Policy:
    """It takes what lies under `Flat`: the user's observations, mirrored if they were."""
    added = added_layers(envs)
    flat, hold, mirror = (first_of(kind, added) for kind in (Flat, Hold, Alternate))
    recipe.skip_frames = hold.steps if hold else 1
    recipe.mirror_frames = mirror.frames if mirror else None
    spaces = flat.env.observation_space, flat.env.action_space
    return Policy(network.run, *spaces, recipe, recipe.make, True, flat.appends_mask, state)


def frames_policy(saved: Saved, network: Network, envs: Any, recipe: Recipe, state: Any) -> Policy:
    """It takes what the script's `make_envs` gives. Its recipe is not yet known to make that."""
    game, saved_state = OneGame(envs), envs.state_dict()
    recipe.env_frames = {"sticky_actions": getattr(saved.args, "sticky_actions", 0.0)}

    def make_env(render_mode: str | None = None, **keywords: Any) -> Env:
        args = replace(saved.args, env_kwargs=saved.args.env_kwargs | keywords)
        envs = saved.script.make_envs(replace(args, capture_video=bool(render_mode)), 1, True)
        envs.load_state_dict(saved_state)
        return OneGame(envs)

    spaces = game.observation_space, game.action_space
    return Policy(network.run, *spaces, recipe, make_env, False, False, state)


def network_of(agent: Any, envs: Any, args: Any) -> Network:
    added, dtype = added_layers(envs), envs.single_observation_space.dtype
    if flat := first_of(Flat, added):
        adapters = [layer for layer in added if isinstance(layer, Adapter)]
    else:  # it gets frames, so all that is left to do is to number the buttons
        adapters = list(filter(None, [buttons_of(envs)]))
    dtypes = [getattr(torch, np.dtype(x).name) for x in (flat.dtype if flat else dtype, dtype)]
    if hasattr(args, "eval_actions"):
        return Network(agent, adapters, dtypes, sample=args.eval_actions == "sampled")
    return Network(agent, adapters, dtypes)


def suspects(added: list[Any]) -> str:
    """The likeliest cause: wrappers that a copy has added, which its user's environment lacks."""
    ours = "environments.", "gymnasium.wrappers.transform_observation.Flatten"
    kinds = [type(layer) for layer in added]
    names = [k.__name__ for k in kinds if not f"{k.__module__}.{k.__name__}".startswith(ours)]
    if names and first_of(Flat, added):
        return f"make_env adds {', '.join(names)}; give wrappers with --env-wrappers"
    return "all that `evaluate` and `make_env` do to an action must be in Agent.act or an Adapter"


def checked_policy(saved: Saved, eval_actions: str | None) -> tuple[Policy, Network, list[Turn]]:
    saved.change(eval_episodes=EPISODES, eval_e=0)
    if eval_actions and not hasattr(saved.args, "eval_actions"):
        raise UserError("this script has no --eval-actions: its policy has one way to act")
    if eval_actions:
        saved.change(eval_actions=eval_actions)

    with saved.loaded() as (agent, envs):
        added, build = added_layers(envs), build_of(envs)
        network, recipe = network_of(agent, envs, saved.args), recipe_of(envs, saved.args)
        state = agent.initial_state(1).detach().numpy() if hasattr(agent, "initial_state") else None
        recorder = Recorder(agent)
        if flat := first_of(Flat, added):
            policy = flat_policy(network, envs, recipe, state)
            recorder.tap(flat, first_of(Alternate, added), holds=recipe.skip_frames > 1)
        else:
            policy = frames_policy(saved, network, envs, recipe, state)
        saved.play(agent, envs, recorder.hear)

    turns = recorder.finish()
    expected = np.array([turn.action for turn in turns])
    if not policy.is_flat:
        for buttons in network.adapters:
            expected = buttons.decode(expected)
        recipe.needs_script = usual_build(recipe) != build  # now: a simulator may allow only one
    problem = f"{saved.run.name} would not play as its script evaluates it: {suspects(added)}"
    with user_error(problem, Exception):
        if where := difference(replay(policy, turns)["action"], expected, turns):
            raise ValueError(where)
    return policy, network, turns
