"""Makes the tensors that torch creates lazily exist, so that a peer's can be copied into them."""

import torch
from torch import Tensor
from torch.optim import Optimizer


def gradient_of(weights: Tensor) -> Tensor:
    """Their gradient, or zeros. Frozen weights keep none, so that momentum cannot move them."""
    gradient = torch.zeros_like(weights) if weights.grad is None else weights.grad
    weights.grad = gradient if weights.requires_grad else None
    return gradient


def allocate_state(optimizer: Optimizer) -> None:
    """Make any optimiser allocate its state, by a step on zero gradients that is then undone."""
    before = {p: p.detach().clone() for group in optimizer.param_groups for p in group["params"]}
    for p in before:
        gradient_of(p)
    optimizer.step()
    for p, values in before.items():
        p.data.copy_(values)
        if "step" in optimizer.state.get(p, {}):
            optimizer.state[p]["step"] *= 0
