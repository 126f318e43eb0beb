"""How each kind of tensor is sent under --averaging-compression."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from hivemind import compression
from numpy.typing import NDArray
from torch import Tensor


class EightBit(compression.Uniform8BitQuantization):
    """hivemind's cannot decode under NumPy 2.4, and cuts off the largest gradients.

    These levels reach the largest value, and lie closer together near zero, where most values are.
    """

    def quantize(self, tensor: Tensor, allow_inplace: bool = False) -> tuple[NDArray[Any], ...]:
        largest = tensor.abs().max().clamp(min=1e-30)
        roots = tensor.sign() * (tensor.abs() / largest).sqrt()  # from -1 to 1
        indices = 127 + (127 * roots).round()
        level_roots = torch.arange(-127, 128) / 127
        levels = largest * level_roots * level_roots.abs()
        return indices.byte().numpy(), levels.numpy()

    def extract(self, message: Any) -> Tensor:
        """The message has a count, the 255 levels, and the indices."""
        levels = np.frombuffer(message.buffer, np.float32, count=255, offset=8)
        indices = np.frombuffer(message.buffer, np.uint8, offset=8 + levels.nbytes)
        return torch.from_numpy(levels[indices]).reshape(tuple(message.size))


EXACT = compression.NoCompression()
HALF = compression.Float16Compression()
EIGHT_BIT = EightBit()
# Peers decode, and encode their replies, with what is in this table.
compression.serialization._BASE_COMPRESSION_TYPES["UNIFORM_8BIT"] = EIGHT_BIT

# Other kinds are sent whole: in float16 Adam's squares would underflow, and statistics overflow.
CODECS = {
    "weights": HALF,
    "exp_avg": HALF,
    "gradients": compression.SizeAdaptiveCompression(1025, HALF, EIGHT_BIT),
}


def codec_for(kinds: Sequence[str], compress: bool) -> Any:
    """The codec for a list of tensors of these kinds."""
    codecs = [CODECS.get(kind, EXACT) if compress else EXACT for kind in kinds]
    return compression.PerTensorCompression(codecs)
