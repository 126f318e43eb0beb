import pytest
import torch
from torch import nn

from common.layers import layer_init


@pytest.mark.parametrize("layer", [nn.Linear(20, 5), nn.Conv2d(4, 5, 3)], ids=["linear", "conv"])
def test_rows_are_orthogonal_with_length_gain_and_the_bias_is_zero(layer):
    rows = layer_init(layer, 3.0).weight.detach().flatten(1)
    torch.testing.assert_close(rows @ rows.T, 9 * torch.eye(5))
    assert not layer.bias.any()
