"""3x3 convolutions on the small maps that a ResNet's last stages get from small images."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MIN_BATCH = 8  # below this, arranging the matrix costs more than it saves


def runs_eagerly_on_cpu(x: Tensor) -> bool:
    """Whether `x` is a batch of maps on a CPU. Graphs that are recorded keep plain convolutions."""
    recording = torch.jit.is_tracing() or torch.compiler.is_compiling()
    return not recording and isinstance(x, Tensor) and x.is_cpu and x.ndim == 4


class SmallMapConv2d(nn.Conv2d):
    """A Conv2d that on a CPU skips its padding when the map is at most 2x2.

    There most of the kernel only multiplies zeros, and the rest is one matrix product. A batch
    with fewer cells than channels is also a matrix product when it trains in bfloat16: oneDNN's
    convolution would spend most of its time on rearranging the weights and their gradient.

    Attributes:
        matrices: Set to a dict once the weights are final, to keep the matrix for each map size.
    """

    matrices: dict[tuple[int, torch.dtype], Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not runs_eagerly_on_cpu(x):
            return super().forward(x)
        count, _, side, width = x.shape
        if side > 2 or side != width or count < _MIN_BATCH:
            few = count * side * width <= self.in_channels * self.stride[0] ** 2
            learns = self.weight.requires_grad and torch.is_grad_enabled()
            as_product = few and learns and torch.is_autocast_enabled("cpu")
            return self._on_windows(x) if as_product else super().forward(x)
        cells = side if self.stride == (1, 1) else 1
        kept = {} if self.matrices is None else self.matrices
        if (matrix := kept.get(key := (side, self.weight.dtype))) is None:
            kernel = self.weight.permute(0, 2, 3, 1)
            windows = [slice(1 - i, 1 - i + side) for i in range(cells)]
            parts = [kernel[:, rows, columns] for rows in windows for columns in windows]
            matrix = kept[key] = torch.stack(parts)
        y = F.linear(
            x.permute(0, 2, 3, 1).reshape(count, -1),
            matrix.reshape(cells * cells * self.out_channels, -1),
            None if self.bias is None else self.bias.repeat(cells * cells),
        )
        return y.reshape(count, cells, cells, -1).permute(0, 3, 1, 2)

    def _on_windows(self, x: Tensor) -> Tensor:
        (height, width), step = x.shape[2:], self.stride[0]
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        shifts = itertools.product(range(3), repeat=2)
        cells = [padded[:, i : i + height : step, j : j + width : step] for i, j in shifts]
        matrix = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(torch.cat(cells, 3), matrix, self.bias).permute(0, 3, 1, 2)


def skip_padding(module: nn.Module) -> None:
    """Turn the plain 3x3 convolutions of `module` into `SmallMapConv2d`, in place."""
    for conv in module.modules():
        if type(conv) is nn.Conv2d and conv.stride in ((1, 1), (2, 2)):
            shape = (conv.kernel_size, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
            if shape == ((3, 3), (1, 1), (1, 1), 1, "zeros"):
                conv.__class__ = SmallMapConv2d
