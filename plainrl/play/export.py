"""Write a run's policy as one ONNX file, with its normaliser, bins and action bounds inside.

    plainrl export runs/NAME --output policy.onnx

This runs the code in the run's script.py: export only runs that you trust.
"""

import argparse
import json
import logging
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from environments.adapters.base import Array
from plainrl.errors import Parser, UserError, one_line, write_whole
from plainrl.play.loading import checked_policy
from plainrl.play.policy import Network, Policy
from plainrl.play.saved import Saved, find_modules
from plainrl.play.verify import TOLERANCE, Turn, difference, replay

TIES = 0.01  # the share of steps at which rounding may tip a greedy choice the other way
RANDOM = "Random", "Multinomial", "Bernoulli"  # how the names of operators that sample begin
SAMPLED_TURNS, DRAWS, BATCH = 4, 2000, 100  # where a file's samples are compared, and how many


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = Parser("plainrl export", __doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run directory")
    add("--output", type=Path, metavar="FILE", help="default: policy.onnx in the run directory")
    add("--script", type=Path, metavar="FILE", help="use this script, and not the run's own")
    add("--float64", action="store_true", help="take observations that float32 cannot hold")
    add("--eval-actions", choices=["sampled", "likeliest"], help="default: as the run evaluates")
    add("--show-text", action="store_true", help="keep the text of --env-kwargs in the file")
    args = parser.parse_args(argv)
    args.output = args.output or args.run / "policy.onnx"
    if args.output.suffix.lower() != ".onnx":
        raise UserError(f"--output {args.output} must end in .onnx")
    return args


def convert(network: Network, example: dict[str, Array]) -> Any:
    """The ONNX model, for batches of any size. The exporter would take a size of 1 as fixed."""
    inputs = {name: torch.tensor(np.concatenate([x, x])) for name, x in example.items()}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            network,
            kwargs=inputs,
            input_names=list(inputs),
            output_names=list(network(**inputs)),
            dynamic_shapes={name: {0: "batch"} for name in inputs},
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return model


def sampled_apart(found: Array, expected: Array) -> bool:
    """Whether two sets of draws differ in any part of the action, by Kolmogorov and Smirnov's test.

    Draws from one distribution fail it once in a billion times.
    """
    found, expected = np.sort(found.astype(float), 0), np.sort(expected.astype(float), 0)
    places = math.ceil(math.sqrt(len(found) * math.log(2e9)))
    rounding = TOLERANCE * np.abs(expected).max(0)
    is_lower = found[places:] < expected[:-places] - rounding
    is_higher = found[:-places] > expected[places:] + rounding
    return bool((is_lower | is_higher).any())


def verify(model: Any, policy: Policy, turns: list[Turn], dtype: Any) -> str:
    """Where the file departs from the policy. Its random numbers are its own, so if it draws any,
    its actions are compared by their distribution."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]

    def engine(inputs: dict[str, Array]) -> dict[str, Array]:
        inputs = inputs | {"observation": inputs["observation"].astype(dtype)}
        return dict(zip(names, session.run(names, inputs), strict=True))

    expected, found = replay(policy, turns), replay(replace(policy, engine=engine), turns)
    samples = any(node.op_type.startswith(RANDOM) for node in model.graph.node)
    for name in [name for name in names if name != "action" or not samples]:
        if where := difference(found[name], expected[name], turns, TIES * (name == "action")):
            return f"{name}: {where}"
    if not samples:
        return ""
    # Frames are slow to run, and have had their log-probabilities compared.
    batches = range(DRAWS // BATCH if policy.is_flat else 2)
    for turn in turns[:: math.ceil(len(turns) / SAMPLED_TURNS)]:
        batch = {name: x.repeat(BATCH, 0) for name, x in policy.inputs(turn.obs, turn.mask).items()}
        ours, theirs = ([run(batch)["action"] for _ in batches] for run in (engine, policy.engine))
        if sampled_apart(np.concatenate(ours), np.concatenate(theirs)):
            return f"it samples otherwise at step {turn.step + 1} of episode {turn.episode}"
    return ""


def checked_model(network: Network, policy: Policy, turns: list[Turn], dtype: Any) -> Any:
    example = policy.inputs(turns[0].obs, turns[0].mask)
    try:
        model = convert(network, example | {"observation": example["observation"].astype(dtype)})
        where = verify(model, replace(policy, engine=network.run), turns, dtype)
    except Exception as error:
        cause = one_line(error.__cause__ or error)  # the exporter wraps it in pages of advice
        raise UserError(f"ONNX cannot hold this policy; load_policy plays it ({cause})") from error
    if where:
        is_narrowed = dtype == "float32" and torch.float64 in network.dtypes
        cure = "try --float64" if is_narrowed else "load_policy can play it"
        raise UserError(f"the ONNX file would not play as the run does; {cure} ({where})")
    return model


def describe(policy: Policy, dtype: Any, private: dict[str, Any]) -> dict[str, str]:
    recipe = policy.recipe
    if policy.is_flat:
        expects = [f"{dtype} (batch, n): observations, flattened by gymnasium.spaces.flatten"]
    elif recipe.needs_script:
        expects = [f"{dtype}: a batch of observations from the script's make_envs"]
    else:
        expects = [f"{dtype} (batch, planes, height, width): the last four frames, oldest first"]
    if recipe.skip_frames > 1:
        expects.append(f"hold each action for {recipe.skip_frames} steps")
    if recipe.mirror_frames:
        expects.append(f"play in environments.symmetry.Alternate(env, {recipe.mirror_frames})")
    if recipe.env_state:
        expects.append("its wrappers have state, so make the environment with plainrl.make_env")
    if policy.takes_mask:
        expects.append("action_mask, bool (batch, choices): the environment's action_masks()")
    metadata = recipe.metadata(private)
    if policy.initial_state is not None:
        expects.append("state: initial_state at an episode's start, and then the last next_state")
        metadata["initial_state"] = json.dumps(policy.initial_state[0].tolist())
    spaces = {name: str(vars(policy)[name]) for name in ("observation_space", "action_space")}
    return metadata | spaces | {"expects": "; ".join(expects)}


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    find_modules(args)
    saved = Saved(args.run, args.script)
    policy, network, turns = checked_policy(saved, args.eval_actions)
    floats = "float64" if args.float64 else "float32"
    dtype = floats if policy.is_flat else np.dtype(policy.observation_space.dtype).name
    metadata = describe(policy, dtype, {} if args.show_text else saved.args.env_kwargs)
    if network.options.get("sample") and policy.is_flat:
        # Its noise would hide a small error, so the same network is first checked without.
        likeliest = Network(network.agent, network.adapters, network.dtypes, sample=False)
        checked_model(likeliest, policy, turns, dtype)
    model = checked_model(network, policy, turns, dtype)
    onnx.helper.set_model_props(model, metadata)
    write_whole(args.output, model.SerializeToString())
    print(f"wrote {args.output}, checked on {len(turns):,} steps of the run's evaluation")
    print(metadata["expects"])
    return 0
