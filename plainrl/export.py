"""Write a run's policy as one ONNX file, with its normaliser, bins and action bounds inside.

    plainrl export runs/NAME --output policy.onnx

This runs the code in the run's script.py: export only runs that you trust.
"""

import argparse
import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

from plainrl.errors import Parser, UserError, read_json, require_extra, user_error


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = Parser("plainrl export", __doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run directory")
    add("--output", type=Path, metavar="FILE", help="default: policy.onnx in the run directory")
    add("--script", type=Path, metavar="FILE", help="use this script, and not the run's own")
    args = parser.parse_args(argv)
    args.output = args.output or args.run / "policy.onnx"
    if args.output.suffix.lower() != ".onnx":
        raise UserError(f"--output {args.output} must end in .onnx")
    return args


def convert(module: Any) -> Any:
    """The ONNX model, for batches of any size."""
    import torch

    example = torch.cat([module.example] * 2)  # the exporter takes a size of 1 for a constant
    samples = isinstance(module(example), tuple)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (example,),
            input_names=["observation"],
            output_names=["action", "log_probabilities"] if samples else ["action"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program
    return program.model_proto


def verify(model: bytes, module: Any) -> None:
    """An edited network may use something that converts wrongly. Sampled actions cannot be
    compared, so for a policy that samples, the last output is its log-probabilities."""
    import numpy as np
    import onnxruntime
    import torch

    with torch.no_grad():
        output = module(module.example)
    expected = (output[-1] if isinstance(output, tuple) else output).numpy()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    found = session.run(None, {"observation": module.example.numpy()})[-1]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    require_extra("export")
    import onnx

    from plainrl.policy import load_module

    sys.path.append(str(args.script.parent if args.script else Path.cwd()))  # for module:Env-v0
    module = load_module(args.run, args.script)
    with user_error("this policy cannot be converted to ONNX; load_policy can play it", Exception):
        model = convert(module)
        verify(model.SerializeToString(), module)
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    config = read_json(args.run / "config.json")
    metadata = {
        "expects": module.expects,
        "env_id": config["env_id"],
        "env_kwargs": json.dumps(config.get("env_kwargs", {})),
        "env_wrappers": json.dumps(config.get("env_wrappers", [])),
        "observation_space": module.observation_space,
        "action_space": module.action_space,
    }
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    with user_error(f"cannot write --output {args.output}", OSError):
        args.output.parent.mkdir(parents=True, exist_ok=True)
        partial = args.output.with_suffix(".onnx.tmp")
        try:
            partial.write_bytes(model.SerializeToString())
            partial.replace(args.output)
        finally:
            partial.unlink(missing_ok=True)
    print(f"wrote {args.output}\n{module.expects}")
    return 0
