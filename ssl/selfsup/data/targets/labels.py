"""Class labels: one for each image, or a flag for each image and class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_FLAGS = 2**24


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of some images.

    Attributes:
        values: (N,) int64 indices into `classes`; or (N, C) int8 for several labels an image,
            with 1 present, 0 absent and -1 ignored. Without `classes` they are plain numbers,
            for a task that predicts those.
    """

    values: np.ndarray
    classes: tuple[str, ...]

    @classmethod
    def of(cls, values: np.ndarray | None, classes: Sequence[str]) -> Labels | None:
        return None if values is None else cls(values, tuple(classes))

    def subset(self, indices: np.ndarray) -> Labels:
        return Labels(self.values.take(indices, axis=0), self.classes)


def flag_table(sets: Sequence[Sequence[int]], ids: np.ndarray, classes: int) -> Any:
    """(N, classes) int8, in which row n has a 1 for each of `sets[ids[n]]`."""
    from scipy.sparse import csr_matrix

    present = np.array([place for own in sets for place in own], np.int64)
    starts = np.cumsum([0, *map(len, sets)])
    rows = csr_matrix((np.ones(len(present), np.int8), present, starts), (len(sets), classes))
    return TagSets(rows).take(ids)


class TagSets(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for an (N, C) array of 1 and 0, and stores only the ones.

    Indexing gives plain rows. `take` stays sparse while the result is large. Anything else fills
    the whole array in, so it is for held-out parts.
    """

    ndim, dtype = 2, np.dtype(np.int8)

    def __init__(self, rows: Any) -> None:
        self.rows, self.shape = rows, rows.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        chosen = self.rows[index].toarray()
        return chosen[0] if isinstance(index, int | np.integer) else chosen

    def take(self, indices: np.ndarray, axis: int = 0) -> TagSets | np.ndarray:
        chosen = self.rows[indices]
        return TagSets(chosen) if np.prod(chosen.shape) > _MOST_FLAGS else chosen.toarray()

    def moved(self, places: np.ndarray, classes: int) -> TagSets:
        """With column c at `places[c]`, among `classes` columns."""
        parts = self.rows.data, places[self.rows.indices], self.rows.indptr
        return TagSets(type(self.rows)(parts, (len(self), classes)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.rows.toarray().astype(dtype or self.dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


def present(labels: np.ndarray | TagSets) -> tuple[np.ndarray, np.ndarray]:
    """The image and the class of each 1 in a table of flags."""
    rows, classes = (labels.rows if isinstance(labels, TagSets) else labels == 1).nonzero()
    return rows, classes
