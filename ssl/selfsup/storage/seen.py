"""Seen: the images that a model has learned from or was chosen on. It travels with the weights."""

from __future__ import annotations

import base64
import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from selfsup.errors import SelfsupError

# Against a record of ten million keys, one new image in 14 million is taken for a known one.
KEY_BYTES = 6
_PARTS = ("learned", "chose", "held")


def as_keys(*parts: np.ndarray) -> np.ndarray:
    """The distinct keys of `parts`, sorted."""
    keys = np.sort(np.concatenate([np.zeros(0, np.int64), *parts]))
    return keys[np.diff(keys, prepend=-1) > 0]


def contains(keys: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Which of `asked` are among the sorted `keys`."""
    found, order = np.zeros(len(asked), bool), np.argsort(asked)  # in order, a search is faster
    if len(keys):
        found[order] = keys.take(keys.searchsorted(asked[order]), mode="clip") == asked[order]
    return found


@dataclass(frozen=True)
class EarlierRun:
    """What a checkpoint of format 1 stored in place of a record.

    Attributes:
        data: The `data` section of its config.
        files: Its hold-out, as `fingerprints.recognise` takes it. None if it stored none.
        supervised: Whether it learned labels, boxes or masks.
    """

    data: Mapping[str, Any]
    files: Sequence[str] | None
    supervised: bool


@dataclass(frozen=True, eq=False)
class Seen:
    """Sorted keys of images and of their groups, as `identity.keys_of` gives them.

    Attributes:
        learned: The images whose labels, boxes or masks were trained on.
        chose: Those that picked these weights among others.
        held: The hold-out, if one was drawn, and `seed` is the `data.split_seed` that drew it.
        watched: Whether the run was validated on a test split.
        earlier: For a checkpoint from before there were records. It is not stored.
        resumed: The run goes on, so its hold-out may not grow. It is not stored.
    """

    learned: np.ndarray = field(default_factory=as_keys, repr=False)
    chose: np.ndarray = field(default_factory=as_keys, repr=False)
    held: np.ndarray = field(default_factory=as_keys, repr=False)
    seed: int = 0
    watched: bool = False
    earlier: EarlierRun | None = field(default=None, repr=False)
    resumed: bool = False

    def __bool__(self) -> bool:
        return any(len(getattr(self, part)) for part in _PARTS) or self.earlier is not None

    def __deepcopy__(self, memo: object) -> Seen:
        return self  # it never changes, and models are copied often

    def __or__(self, other: Seen) -> Seen:
        """What either has seen, as for a student and its teacher."""
        if not other:
            return self
        learned, chose, held = (as_keys(getattr(self, p), getattr(other, p)) for p in _PARTS)
        seed = self.seed if len(self.held) else other.seed
        runs = filter(None, (self.earlier, other.earlier))
        earlier = max(runs, key=lambda run: run.supervised, default=None)
        return Seen(learned, chose, held, seed, self.watched, earlier, self.resumed)

    def after(self, training: Seen) -> Seen:
        """The record of these weights after further `training`, whose hold-out it takes."""
        learned, chose = (
            as_keys(self.learned, training.learned),
            as_keys(self.chose, training.chose),
        )
        return replace(training, learned=learned, chose=chose)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for a checkpoint or a JSON file."""
        return {**self._packed, "seed": self.seed, "watched": self.watched}

    @functools.cached_property
    def _packed(self) -> dict[str, str]:
        return {part: _pack(getattr(self, part)) for part in _PARTS}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any] | None, source: object) -> Seen:
        """The record that `source` stores under `seen`. Without one it is empty."""
        if values is None:
            return cls()
        try:
            learned, chose, held = (_unpack(values[part]) for part in _PARTS)
            return cls(learned, chose, held, int(values["seed"]), bool(values.get("watched")))
        except (KeyError, TypeError, ValueError, zlib.error):
            raise SelfsupError(
                f"The record of seen images in {source} is damaged. Copy or export it again."
            ) from None

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any], source: object) -> Seen:
        """The record of a checkpoint, or else what one of format 1 knew about its hold-out."""
        if "seen" in checkpoint:
            return cls.from_dict(checkpoint["seen"], source)
        data = (checkpoint.get("config") or {}).get("data") or {}
        supervised = "classes" in (checkpoint.get("model") or {})
        return cls(earlier=EarlierRun(data, checkpoint.get("held_out"), supervised))


def _pack(keys: np.ndarray) -> str:
    """The gaps between the keys, byte by byte: their high bytes are zeros, which compress."""
    gaps = np.diff(keys, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8)
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    packed = packer.compress(gaps[:, :KEY_BYTES].T.tobytes()) + packer.flush()
    return base64.b64encode(packed).decode()


def _unpack(text: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    gaps = np.zeros((len(planes) // KEY_BYTES, 8), np.uint8)
    gaps[:, :KEY_BYTES] = planes.reshape(KEY_BYTES, len(gaps)).T
    return np.cumsum(gaps.view("<i8"))
