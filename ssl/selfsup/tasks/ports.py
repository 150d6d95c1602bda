"""What a model takes and gives, whoever made it and whichever runtime has it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from selfsup.errors import SelfsupError

INPUT = "images"  # the input of our own graphs
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension that is chosen at run time is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.name} ({', '.join('?' if n is None else str(n) for n in self.shape)})"


@dataclass(frozen=True)
class Signature:
    """The ports of a model, the precision it is stored in and the description it embeds."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    precision: str = "fp32"
    embedded: dict[str, Any] | None = None

    @property
    def image(self) -> Port:
        """The input that takes pictures. Of several with four dimensions, one for RGB or grey."""
        ports = [port for port in self.inputs if len(port.shape) == 4]
        for channels in (3, 1):
            for port in ports:
                if channels in (port.shape[1], port.shape[3]):
                    return port
        if ports:
            return ports[0]
        raise SelfsupError(
            "This is not an image model: no input is (N, C, H, W) or (N, H, W, C). "
            f"It takes: {', '.join(map(str, self.inputs)) or 'nothing'}."
        )

    @property
    def channels_last(self) -> bool:
        _, first, middle, last = self.image.shape
        if first in (1, 3) or last is None:
            return False
        return last in (1, 3) or all(side is None or last < side for side in (first, middle))

    @property
    def channels(self) -> int | None:
        return self.image.shape[3 if self.channels_last else 1]

    @property
    def batch_size(self) -> int | None:
        return self.image.shape[0]

    @property
    def size(self) -> tuple[int | None, int | None]:
        """Height and width."""
        shape = self.image.shape
        return (shape[1], shape[2]) if self.channels_last else (shape[2], shape[3])
