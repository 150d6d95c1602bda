"""A ViT's positions for any grid: a resized table, sine codes or rotary angles.

Resizing is two matrix products. The result equals `F.interpolate(mode='bicubic')`, but it exports
to ONNX with antialiasing and has a deterministic gradient on a GPU.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    d = distance.abs().clamp(max=2)
    return torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2))


def _resize_matrix(
    old: int, new: int, antialias: bool, offset: float | Tensor, device: torch.device
) -> Tensor:
    """(new, old). While tracing, `new` is a tensor, so nothing here branches on it."""
    index = torch.arange(new, device=device).float()[:, None]
    step = old / (index[-1] + 1 + offset)
    centres = (index + 0.5) * step - 0.5
    cells = torch.arange(old, device=device).float()
    if antialias:  # Pillow's rule: a wider kernel when shrinking, cut off at the border
        weights = _cubic((cells - centres) / step.clamp(min=1), -0.5)
        return weights / weights.sum(1, keepdim=True)
    padded = torch.arange(-2, old + 2, device=device).float()  # OpenCV's: the border repeats
    return _cubic(padded - centres, -0.75) @ (padded.clamp(0, old - 1)[:, None] == cells).float()


def resize_positions(
    table: Tensor, side: int, grid: tuple[int, int], antialias: bool, offset: float = 0.0
) -> Tensor:
    """A (1, side * side, D) table as one for `grid`, (1, rows * columns, D).

    DINO's and DINOv2's own code scales the table as if each side of `grid` were `offset` longer.
    """
    if not torch.jit.is_tracing() and grid == (side, side):
        return table
    if offset and torch.jit.is_tracing():  # the graph must also leave the stored size alone
        resized = torch.as_tensor((grid[0] != side) | (grid[1] != side))
        offset = torch.where(resized, offset, 0.0)  # type: ignore[assignment]
    with torch.autocast("cpu" if table.is_meta else table.device.type, enabled=False):
        rows, columns = (_resize_matrix(side, n, antialias, offset, table.device) for n in grid)
        by_row = (rows.to(table) @ table.reshape(side, -1)).reshape(-1, side, table.shape[2])
        return (columns.to(table) @ by_row).reshape(1, -1, table.shape[2])


def sine_positions(rows: int, columns: int, dim: int, device: torch.device) -> Tensor:
    """Fixed (rows * columns, dim) codes: sines and cosines of the column, then of the row."""
    rates = 10_000 ** -(torch.arange(dim // 4, device=device) / (dim // 4))
    cell = torch.arange(rows * columns, device=device)[:, None]
    across, down = cell % columns * rates, cell // columns * rates
    return torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], dim=1)


def rotary_angles(grid: tuple[int, int], dim: int, base: float, device: torch.device) -> Tensor:
    """DINOv3's (rows * columns, dim / 2) angles for heads of `dim`: of the row, then the column.

    Coordinates run from -1 to 1 over the image, whatever its size.
    """
    rates = 2 * math.pi * base ** -(torch.arange(dim // 4, device=device) / (dim // 4))
    centres = (torch.arange(count, device=device).float() + 0.5 for count in grid)
    down, across = ((2 * one / (one[-1] + 0.5) - 1)[:, None] * rates for one in centres)
    return torch.cat(torch.broadcast_tensors(down[:, None], across[None]), 2).flatten(0, 1)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Turn channels i and i + dim / 2 of (N, heads, T, dim) by (N or 1, T, dim / 2) `angles`."""
    cos, sin = angles[:, None].cos(), angles[:, None].sin()
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
