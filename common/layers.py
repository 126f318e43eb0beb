"""Layer initialisation."""

import math
from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def layer_init(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    """Give `layer` orthogonal weights (Saxe et al. 2014) times `gain` and zero bias; return it.

    The default gain keeps the size of the activations the same through a ReLU.
    """
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
