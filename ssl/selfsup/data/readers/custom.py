"""A user's own source: an ImageSet, a torch Dataset, or a dict of them by split."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from selfsup.console import progress
from selfsup.data.dataset import UNSPLIT, Dataset
from selfsup.data.images import ImageSet
from selfsup.data.names import class_order, split_name
from selfsup.data.pixels.decode import UnreadableImage, blamed_on, decode, is_plain, read_bands
from selfsup.data.pixels.levels import to_picture
from selfsup.data.pixels.picture import is_deep_grey, to_rgb
from selfsup.data.pixels.raster import Bands, name_axes
from selfsup.data.targets.labels import Labels
from selfsup.errors import SelfsupError


def read_custom(source: Any, max_pixels: int) -> Dataset:
    if isinstance(source, Dataset):
        return source
    if not isinstance(source, Mapping):
        return Dataset(type(source).__name__, {UNSPLIT: _as_image_set(source, max_pixels)})
    splits = {}
    for key, part in source.items():
        name = split_name(str(key))
        if name is None:
            raise SelfsupError(f"A source's split is train, val, test or unlabelled, not '{key}'.")
        splits[name] = _as_image_set(part, max_pixels)
    return Dataset("custom splits", splits)


def _as_image_set(source: Any, max_pixels: int) -> ImageSet:
    shape = tuple(source.shape) if isinstance(source, np.ndarray | torch.Tensor) else ()
    if len(shape) == 3 and 3 in (shape[0], shape[2]):
        raise SelfsupError(
            f"An array of shape {shape} looks like one colour image. Give a list of images."
        )
    if not isinstance(source, ImageSet):
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise SelfsupError(
                f"{type(source).__name__} is not a source of images: it needs __len__ and "
                "__getitem__, since exact resume reads images by index."
            )
        return Items(source, max_pixels)
    if source.labels is None:
        return source
    name = type(source).__name__
    return source.relabelled(*_class_numbers(source.labels, source.classes, len(source), name))


def _class_numbers(
    values: Any, classes: Any, count: int, name: str
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """A user's labels as class numbers, or as rows of 1, 0 and -1, with the classes' names."""
    classes = () if classes is None else tuple(map(str, classes))
    try:
        labels = np.asarray(values)
    except ValueError:  # rows of different lengths
        labels = np.empty(0)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim not in (1, 2) or len(labels) != count or labels.dtype.kind not in "biufU":
        raise SelfsupError(
            f"{name} must have a label for each of its {count:,} images: a number, a name, or a "
            "row of 1, 0 and -1."
        )
    if labels.dtype.kind == "U":
        classes = class_order(labels.ravel().tolist())
        places = {text: place for place, text in enumerate(classes)}
        return np.array([places[str(text)] for text in labels.tolist()], np.int64), classes
    if (labels == -1).all():  # torchvision's mark for an unlabelled split
        return None, ()
    multiple = labels.ndim == 2
    classes = classes or tuple(map(str, range(labels.shape[1] if multiple else 0)))
    low, high = (-1, 1) if multiple else (0, len(classes) - 1 if classes else np.inf)
    wrong = (labels != np.round(labels)) | (labels < low) | (labels > high)
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0])
        raise SelfsupError(
            f"{name}[{where[0]}] has the label {labels[where]}, which is not a whole number from "
            f"{low} to {high}. Give unlabelled images as a split named 'unlabelled'."
        )
    if not classes:
        numbers, labels = np.unique(labels.astype(np.int64), return_inverse=True)
        classes = tuple(map(str, numbers.tolist()))
    return labels.astype(np.int8 if multiple else np.int64), classes


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image = next((item[key] for key in ("image", "img") if key in item), item)
        return image, item.get("label")
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


class Items(ImageSet):
    """A torch Dataset of images or (image, label). It is not cached: we cannot see it change."""

    def __init__(self, dataset: Any, max_pixels: int) -> None:
        self._dataset, self.max_pixels = dataset, max_pixels
        if len(dataset):
            self.load(0)  # a wrong kind of item should fail now, not in a worker
            if _image_and_label(dataset[0])[1] is not None:
                self.targets = Labels.of(*self._read_labels())

    def _read_labels(self) -> tuple[np.ndarray | None, tuple[str, ...]]:
        dataset, name = self._dataset, type(self._dataset).__name__
        classes = getattr(dataset, "classes", None)
        probes = np.linspace(0, len(self) - 1, 8).astype(int).tolist()
        # These attributes save loading every image, if they agree with a few of the items.
        for attribute in ("targets", "labels"):
            values = getattr(dataset, attribute, None)
            if isinstance(values, list | tuple | np.ndarray | torch.Tensor) and (
                len(values) == len(self)
                and all(np.array_equal(np.asarray(values[i]), self._label(i)) for i in probes)
            ):
                return _class_numbers(values, classes, len(self), name)
        every = progress(range(len(self)), f"Reading the labels of {name}", len(self))
        return _class_numbers([self._label(index) for index in every], classes, len(self), name)

    def _label(self, index: int) -> np.ndarray:
        return np.asarray(_image_and_label(self._dataset[index])[1])

    def __len__(self) -> int:
        return len(self._dataset)

    def path(self, index: int) -> str:
        return f"{type(self._dataset).__name__}[{index}]"

    def _image(self, index: int) -> Any:
        try:
            return self._as_source(_image_and_label(self._dataset[int(index)])[0], index)
        except OSError as error:
            raise UnreadableImage(self.path(index), str(error) or type(error).__name__) from None

    def _as_source(self, image: Any, index: int) -> Any:
        """A path, an image file's bytes, or Bands."""
        if isinstance(image, Image.Image):
            return Bands(np.array(image)[..., None] if is_deep_grey(image) else to_rgb(image))
        if isinstance(image, str | bytes | os.PathLike):
            return image
        if isinstance(image, np.ndarray | torch.Tensor):
            return _from_array(image, self.path(index))
        raise SelfsupError(
            f"{self.path(index)} is a {type(image).__name__}. Give a Pillow image, an array, a "
            "tensor, a path or an image file's bytes, alone or as (image, label)."
        )

    def bands(self, index: int) -> Bands:
        image = self._image(index)
        if isinstance(image, Bands):
            return image
        return read_bands(image, self.max_pixels, name=self.path(index))

    def is_plain(self, index: int) -> bool:
        image = self._image(index)
        if not isinstance(image, Bands):
            return is_plain(image, self.path(index))
        values = image.values
        usual = values.shape[2] in (1, 3) and values.dtype != np.uint16
        return usual and _as_bytes(values) is not None

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        image = self._image(index)
        if not isinstance(image, Bands):
            return decode(image, min_side, self.max_pixels, name=self.path(index))
        values = _as_bytes(image.values)
        with blamed_on(self.path(index)):
            return to_picture(image if values is None else Bands(values, image.alpha))


def _from_array(image: np.ndarray | torch.Tensor, name: str) -> Bands:
    is_tensor = isinstance(image, torch.Tensor)
    values = image.detach().cpu().numpy() if isinstance(image, torch.Tensor) else image
    if values.ndim not in (2, 3) or not values.size:
        raise SelfsupError(f"{name} has shape {tuple(image.shape)}: an image has 2 or 3 axes.")
    if values.ndim == 3 and (
        name_axes(values.shape) != "YXC" or (is_tensor and len(values) in (1, 3, 4))
    ):
        values = values.transpose(1, 2, 0)
    values = np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values)
    if values.shape[2] == 3 and values.dtype.kind == "f" and values.min() < -1e-3:
        raise SelfsupError(
            f"{name} has values from {values.min():.3g} to {values.max():.3g}. Give uint8, or "
            "floats from 0 to 1, and leave normalisation to selfsup."
        )
    return Bands(values, alpha=values.shape[2] == 4)


def _as_bytes(values: np.ndarray) -> np.ndarray | None:
    """The values as uint8, or None if they are outside the usual range of their type."""
    if values.dtype == np.uint8:
        return values
    top = 1 if values.dtype.kind == "f" else 65535 if values.dtype == np.uint16 else 255
    if not (values.min() >= -1e-3 and values.max() <= top + 1e-3):
        return None
    return np.rint(values * (255 / top)).astype(np.uint8)
