import pytest
import torch
from torch import nn

from common.layers import layer_init


@pytest.mark.parametrize("layer", [nn.Linear(20, 5), nn.Conv2d(4, 5, 3)], ids=["linear", "conv"])
def test_rows_are_orthogonal_with_length_gain_and_the_bias_is_zero(layer):
    rows = layer_init(layer, 3.0).weight.detach().flatten(1)
    torch.testing.assert_close(rows @ rows.T, 9 * torch.eye(5))
    assert not layer.bias.any()


def test_a_tiny_bias_lets_a_relu_learn_from_inputs_that_are_all_zero():
    layer = layer_init(nn.Linear(3, 2), bias=1e-6)
    layer(torch.zeros(3)).relu().sum().backward()
    assert layer.bias.grad.tolist() == [1, 1]
