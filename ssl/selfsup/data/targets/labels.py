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


class TagSets:
    """A large (N, C) table of 1 and 0 that stores only the ones.

    Indexing it gives the chosen rows as an array. `np.asarray` and `==` expand all of it.
    """

    ndim, dtype = 2, np.dtype(np.int8)

    def __init__(self, rows: Any) -> None:
        self.rows, self.shape = rows, rows.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        chosen = self.rows[index].toarray()
        return chosen[0] if isinstance(index, int | np.integer) else chosen

    def take(self, indices: np.ndarray, axis: int = 0) -> TagSets | np.ndarray:
        """These rows, which stay sparse if they are still many."""
        chosen = self.rows[indices]
        return TagSets(chosen) if np.prod(chosen.shape) > _MOST_FLAGS else chosen.toarray()

    def moved(self, places: np.ndarray, classes: int) -> TagSets:
        """With column c at `places[c]`, among `classes` columns."""
        parts = self.rows.data, places[self.rows.indices], self.rows.indptr
        return TagSets(type(self.rows)(parts, (len(self), classes)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.rows.toarray().astype(dtype or self.dtype, copy=False)

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other


def present(labels: np.ndarray | TagSets) -> tuple[np.ndarray, np.ndarray]:
    """The image and the class of each label that is given, in the order of the images."""
    if labels.ndim == 1:
        return np.arange(len(labels)), np.asarray(labels)
    rows, classes = (labels.rows if isinstance(labels, TagSets) else labels == 1).nonzero()
    return rows, classes
