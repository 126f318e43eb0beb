"""Watches a run's weights and optimisers through torch's global hooks, and reads its checkpoint."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

EARLY_STEPS = 10  # of the optimisers; a network that matters has been called by then


class Watcher(ExitStack):
    """Within it, each weight is noted with the value that it had when it was first seen."""

    def __init__(self) -> None:
        super().__init__()
        self.built: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.first_values: dict[Tensor, Tensor] = {}
        self.names: dict[Tensor, str] = {}
        self.trainable: list[Tensor] = []
        self.optimizers: dict[Tensor, Optimizer] = {}  # the last that stepped on each weight
        self.steps = 0

    def __enter__(self) -> Self:
        self.enter_context(hooks.register_module_parameter_registration_hook(self.on_build))
        self.enter_context(hooks.register_module_module_registration_hook(self.on_build))
        self.enter_context(register_optimizer_step_pre_hook(self.on_step))
        # A deep copy, such as a target network, registers nothing. It shows when it is called.
        self.calls = self.enter_context(hooks.register_module_forward_pre_hook(self.on_call))
        return self

    def on_build(self, module: nn.Module, _name: str, _part: Any) -> None:
        self.built.add(module)

    def on_start(self) -> None:
        """Call this once the networks are built and initialised. Discarded layers have gone."""
        for module in sorted(self.built, key=lambda module: -len(list(module.modules()))):
            self.note(module, type(module).__name__)  # the outermost gives the fullest name
        self.trainable = [weight for weight in self.first_values if weight.requires_grad]

    def on_call(self, module: nn.Module, _inputs: Any) -> None:
        if self.first_values:
            self.note(module, f"a second {type(module).__name__}")

    def on_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        self.steps += 1
        if self.steps == EARLY_STEPS:
            self.calls.remove()
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self.optimizers[weight] = optimizer
                if weight not in self.names:
                    self.note_weight(weight, f"a tensor of shape {tuple(weight.shape)}")

    def note(self, module: nn.Module, owner: str) -> None:
        for name, weight in module.named_parameters():
            if weight not in self.names and not nn.parameter.is_lazy(weight):
                self.note_weight(weight, f"{owner}.{name}")

    def note_weight(self, weight: Tensor, name: str) -> None:
        self.first_values[weight], self.names[weight] = weight.detach().clone(), name

    def has_moved(self, weight: Tensor) -> bool:
        return not torch.equal(weight, self.first_values[weight])


def leaves(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """All that lies in nested dictionaries and lists, each with the way to it."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{place}.{key}" if place else str(key))
    else:
        yield place, value


def content(tensor: Tensor) -> bytes:
    return tensor.detach().flatten().double().numpy().tobytes()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its numbers, and the `content` of its tensors. An optimiser's settings are left out."""
    found: dict[str, Any] = {}
    for place, value in leaves(torch.load(path, "cpu", weights_only=True)):
        if isinstance(value, Tensor):
            found[place] = content(value)
        elif isinstance(value, int | float) and "param_groups" not in place:
            found[place] = repr(value)  # so that NaN equals NaN
    return found


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [place for place in first | second if first.get(place) != second.get(place)]
