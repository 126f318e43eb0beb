"""Write a run's policy as one ONNX file, with its normaliser, bins and action bounds inside.

    plainrl export runs/NAME --output policy.onnx

This runs the code in the run's script.py: export only runs that you trust.
"""

import argparse
import json
import logging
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
from plainrl.play.policy import Network, Policy
from plainrl.play.saved import find_modules
from plainrl.play.verify import Turn, checked_policy, difference, replay

TIES = 0.01  # the share of steps at which rounding may tip a greedy choice the other way
RANDOM = "Random", "Multinomial", "Bernoulli"  # how the names of operators that sample begin


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = Parser("plainrl export", __doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run directory")
    add("--output", type=Path, metavar="FILE", help="default: policy.onnx in the run directory")
    add("--script", type=Path, metavar="FILE", help="use this script, and not the run's own")
    add("--float64", action="store_true", help="take observations that float32 cannot hold")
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


def verify(model: Any, policy: Policy, turns: list[Turn], dtype: Any) -> str:
    """Where the file departs from the policy. Its random numbers are its own, so if it draws any,
    the other outputs are compared and not the action."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]

    def engine(inputs: dict[str, Array]) -> dict[str, Array]:
        inputs["observation"] = inputs["observation"].astype(dtype)
        return dict(zip(names, session.run(names, inputs), strict=True))

    expected, found = replay(policy, turns), replay(replace(policy, engine=engine), turns)
    samples = any(node.op_type.startswith(RANDOM) for node in model.graph.node)
    for name in [name for name in names if name != "action" or not samples]:
        if where := difference(found[name], expected[name], turns, TIES * (name == "action")):
            return f"{name}: {where}"
    return ""


def describe(policy: Policy, dtype: Any) -> dict[str, str]:
    recipe = policy.recipe
    if policy.is_flat:
        expects = [f"{dtype} (batch, n): observations, flattened by gymnasium.spaces.flatten"]
    elif recipe.needs_script:
        expects = [f"{dtype}: a batch of observations from the script's make_envs"]
    else:
        expects = ["uint8 (batch, planes, height, width): the last four frames, oldest first"]
    if recipe.skip_frames > 1:
        expects.append(f"hold each action for {recipe.skip_frames} steps")
    if recipe.mirror_frames:
        expects.append(f"play in environments.symmetry.Alternate(env, {recipe.mirror_frames})")
    if recipe.env_state:
        expects.append("its wrappers have state, so make the environment with plainrl.make_env")
    if policy.takes_mask:
        expects.append("action_mask, bool (batch, choices): the environment's action_masks()")
    metadata = recipe.metadata()
    if policy.initial_state is not None:
        expects.append("state: initial_state at an episode's start, and then the last next_state")
        metadata["initial_state"] = json.dumps(policy.initial_state[0].tolist())
    spaces = {name: str(vars(policy)[name]) for name in ("observation_space", "action_space")}
    return metadata | spaces | {"expects": "; ".join(expects)}


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    find_modules(args)
    policy, network, turns = checked_policy(args.run, args.script)
    example = policy.inputs(turns[0].obs, turns[0].mask)
    floats = "float64" if args.float64 else "float32"
    dtype = floats if policy.is_flat else example["observation"].dtype.name
    metadata = describe(policy, dtype)
    try:
        model = convert(network, example | {"observation": example["observation"].astype(dtype)})
        where = verify(model, policy, turns, dtype)
    except Exception as error:
        cause = one_line(error.__cause__ or error)  # the exporter wraps it in pages of advice
        raise UserError(f"ONNX cannot hold this policy; load_policy plays it ({cause})") from error
    if where:
        is_narrowed = dtype == "float32" and torch.float64 in network.dtypes
        cure = "try --float64" if is_narrowed else "load_policy can play it"
        raise UserError(f"the ONNX file would not play as the run does; {cure} ({where})")
    onnx.helper.set_model_props(model, metadata)
    write_whole(args.output, model.SerializeToString())
    print(f"wrote {args.output}, checked on {len(turns):,} steps of the run's evaluation")
    print(metadata["expects"])
    return 0
