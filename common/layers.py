"""Layer initialisation."""

import math
from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def layer_init(layer: Layer, gain: float = math.sqrt(2), bias: float = 0.0) -> Layer:
    """Give `layer` orthogonal weights (Saxe et al. 2014) times `gain`, and return it.

    The default gain keeps the size of the activations the same through a ReLU. A tiny positive
    `bias` lets a ReLU pass gradients when all its inputs are zero, as constant ones are once they
    are standardised.
    """
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer
