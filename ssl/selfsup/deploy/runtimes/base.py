"""The interface of a back end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from selfsup.errors import SelfsupError, suggest
from selfsup.tasks.ports import Shape, Signature

Arrays = Mapping[str, np.ndarray]

_DEVICES = ("cpu", "cuda", "gpu", "npu")
_LOWEST_FIRST = ("int8", "fp8", "fp16", "bf16", "tf32", "fp32")


@dataclass(frozen=True)
class RuntimeOptions:
    """How to run a model.

    Attributes:
        device: `cpu` or `cuda`; for OpenVINO also `gpu` or `npu`.
        threads: CPU threads. None leaves the choice to the runtime.
        precision: None runs the file as it is stored; `auto` lets the runtime go lower.
        stream: TensorRT enqueues on a CUDA stream instead of making a blocking call.
        shapes: The smallest, usual and largest shape of each input, where they are known.
    """

    device: str = "cpu"
    device_id: int = 0
    threads: int | None = None
    precision: str | None = None
    stream: bool = False
    shapes: Mapping[str, tuple[Shape, Shape, Shape]] = field(default_factory=dict)


def parse_device(device: str | None, device_id: int | None = None) -> tuple[str | None, int]:
    """The name and the id in `cuda:1`."""
    if device is None:
        return None, device_id or 0
    name, colon, index = device.lower().partition(":")
    if name not in _DEVICES:
        raise SelfsupError(f"Unknown device '{name}'. {suggest(name, _DEVICES)}")
    if colon and not index.isdecimal():
        raise SelfsupError(f"Cannot read the device '{device}'. Its id is a number: {name}:0.")
    if colon and device_id not in (None, int(index)):
        raise SelfsupError(f"Give the device's id once, as {name}:1 or with --device-id 1.")
    return name, int(index) if colon else device_id or 0


@dataclass(frozen=True)
class Usage:
    """The provider that ran the model, and the number of weighted layers in each precision."""

    provider: str
    layers: Counter[str]

    @property
    def precision(self) -> str:
        """The lowest in use, since mixed models keep some layers in fp32."""
        return next((name for name in _LOWEST_FIRST if self.layers[name]), "unknown")


class Runtime:
    """A loaded model. A run has three steps, so that the middle one can be timed alone."""

    version: str
    signature: Signature

    def stage(self, inputs: Arrays) -> None:
        """Put `inputs` on the device, and return when they are there."""
        raise NotImplementedError

    def execute(self) -> None:
        """Run on the staged inputs, and return when the device has finished."""
        raise NotImplementedError

    def fetch(self) -> dict[str, Any]:
        """The outputs of the last run, as arrays that later runs do not overwrite."""
        raise NotImplementedError

    def usage(self) -> Usage:
        """Ask the runtime how it runs the staged inputs. May be slow and take memory."""
        raise NotImplementedError

    def __call__(self, inputs: Arrays) -> dict[str, Any]:
        self.stage(inputs)
        self.execute()
        return self.fetch()


def brief(error: BaseException) -> str:
    """A runtime's error on one line, without the source locations that it passed through."""
    lines = [line.strip() for line in str(error).splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith("Exception from"))
    return (text[:400] + "...") if len(text) > 400 else text or type(error).__name__
