"""Well-known sets, read from the files that their authors publish. Nothing is downloaded."""

from __future__ import annotations

import gzip
import math
import os
import pickle
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.data.dataset import UNSPLIT, Dataset
from selfsup.data.images import ArraySet, ImageSet
from selfsup.data.store.cache_folder import cache_root
from selfsup.errors import SelfsupError
from selfsup.storage.array_pickle import unpickle

_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_DAMAGE = (OSError, EOFError, ValueError, TypeError, LookupError, AttributeError, zlib.error)


def _labelled(pixels: np.ndarray, labels: Any, classes: tuple[str, ...], name: str) -> ImageSet:
    labels = np.array(labels, dtype=np.int64)
    if labels.shape != (len(pixels),) or labels.min() < 0 or labels.max() >= len(classes):
        raise ValueError(f"the labels of {name} do not match its images and classes")
    return ArraySet(pixels, labels, classes, name)


def _class_names(path: Path) -> tuple[str, ...]:
    return tuple(path.read_text(encoding="utf-8").split())


def _cifar_batch(path: Path, label_key: str) -> tuple[np.ndarray, np.ndarray]:
    if path.suffix == ".bin":  # CIFAR-100's records start with a coarse label, then the fine one
        start = 2 if label_key == "fine_labels" else 1
        records = np.fromfile(path, np.uint8).reshape(-1, start + 3072)
        planes, labels = records[:, start:], records[:, start - 1]
    else:
        batch = unpickle(path)
        planes, labels = batch["data"], batch[label_key]
    return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), np.asarray(labels)


def _cifar(
    folder: Path, files: dict[str, list[str]], label_key: str, meta: str, names_file: str
) -> dict[str, ImageSet]:
    suffix = "" if (folder / files["test"][0]).is_file() else ".bin"
    if suffix:
        classes = _class_names(folder / names_file)
    else:
        classes = tuple(unpickle(folder / meta)[f"{label_key[:-1]}_names"])
    splits = {}
    for split, names in files.items():
        pixels, labels = zip(*(_cifar_batch(folder / (n + suffix), label_key) for n in names))
        stacked = np.ascontiguousarray(np.concatenate(pixels))
        splits[split] = _labelled(stacked, np.concatenate(labels), classes, f"{folder}/{split}")
    return splits


def _cifar10(folder: Path) -> dict[str, ImageSet]:
    files = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
    return _cifar(folder, files, "labels", "batches.meta", "batches.meta.txt")


def _cifar100(folder: Path) -> dict[str, ImageSet]:
    files = {"train": ["train"], "test": ["test"]}
    return _cifar(folder, files, "fine_labels", "meta", "fine_label_names.txt")


def _stl10(folder: Path) -> dict[str, ImageSet]:
    def pixels(split: str) -> np.ndarray:
        columns = np.memmap(folder / f"{split}_X.bin", np.uint8, "r")
        return np.asarray(columns).reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)

    classes, splits = _class_names(folder / "class_names.txt"), {}
    for split in ("train", "test"):
        labels = np.fromfile(folder / f"{split}_y.bin", np.uint8).astype(np.int64) - 1
        splits[split] = _labelled(pixels(split), labels, classes, f"{folder}/{split}")
    if (folder / "unlabeled_X.bin").exists():
        splits["unlabelled"] = ArraySet(pixels("unlabeled"), name=f"{folder}/unlabeled")
    return splits


def _idx(path: Path) -> np.ndarray:
    """An array of bytes in MNIST's format, compressed or not."""
    with open(path, "rb") if path.exists() else gzip.open(f"{path}.gz") as file:
        kind, dimensions = struct.unpack(">2xBB", file.read(4))
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        if kind != 8 or math.prod(shape) > 2**33:
            raise ValueError(f"{path.name} is not an IDX file of bytes")
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def _fashion_mnist(folder: Path) -> dict[str, ImageSet]:
    # MNIST and its other look-alikes have the same file names.
    is_fashion = "fashion" in str(folder.resolve()).lower()
    splits = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        pixels = _idx(folder / f"{prefix}-images-idx3-ubyte")
        labels = _idx(folder / f"{prefix}-labels-idx1-ubyte")
        classes = _FASHION_CLASSES if is_fashion else tuple(map(str, range(10)))
        splits[split] = _labelled(pixels, labels, classes, f"{folder}/{split}")
    return splits


@dataclass(frozen=True)
class _Published:
    read: Callable[[Path], dict[str, ImageSet]]
    folders: tuple[str, ...]  # what the archives unpack to, and where other tools put them
    markers: tuple[str, ...]  # any one of these files identifies the set
    how_to_get: str


_PUBLISHED = {
    "cifar10": _Published(
        _cifar10,
        ("cifar-10-batches-py", "cifar-10-batches-bin"),
        ("data_batch_1", "data_batch_1.bin"),
        "Unpack https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz in {root}",
    ),
    "cifar100": _Published(
        _cifar100,
        ("cifar-100-python", "cifar-100-binary"),
        ("meta", "fine_label_names.txt"),
        "Unpack https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz in {root}",
    ),
    "stl10": _Published(
        _stl10,
        ("stl10_binary",),
        ("train_X.bin",),
        "Unpack http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz in {root}",
    ),
    "fashion-mnist": _Published(
        _fashion_mnist,
        ("fashion-mnist", "FashionMNIST/raw"),
        ("train-images-idx3-ubyte.gz", "train-images-idx3-ubyte"),
        "Install Debian's dataset-fashion-mnist, or put the four .gz files of "
        "https://github.com/zalandoresearch/fashion-mnist in {root}/fashion-mnist",
    ),
}
NAMES = (*_PUBLISHED, "digits")


def canonical_name(text: str) -> str | None:
    """`cifar10` for `CIFAR-10`, and so on. None if `text` is no set's name."""
    squeezed = text.lower().replace("-", "").replace("_", "")
    return next((name for name in NAMES if name.replace("-", "") == squeezed), None)


def _holds(folder: Path, name: str) -> bool:
    if name == "cifar100" and not any(os.path.isfile(folder / n) for n in ("train", "train.bin")):
        return False  # other sets have a file called `meta` too
    return any(os.path.isfile(folder / marker) for marker in _PUBLISHED[name].markers)


def name_of_folder(folder: str) -> str | None:
    """The set whose published files lie directly in `folder`."""
    return next((name for name in _PUBLISHED if _holds(Path(folder), name)), None)


def _locate(name: str, root: str | None) -> Path:
    stated = root or os.environ.get("SELFSUP_DATASETS")
    home = Path(stated).expanduser() if stated else cache_root() / "datasets"
    roots = [home] if root else [home, Path("data"), Path(), Path("/usr/share/datasets")]
    for base in roots:
        inside = [base / own / sub for own in ("", name) for sub in _PUBLISHED[name].folders]
        for folder in (*inside, base / name, *([base] if root else [])):
            if _holds(folder, name):
                return folder
    advice = _PUBLISHED[name].how_to_get.format(root=home)
    raise SelfsupError(f"Cannot find {name}. {advice}, or set SELFSUP_DATASETS to where it is.")


def read_named(name: str, root: str | None = None) -> Dataset:
    if name == "digits":
        return Dataset(name, {UNSPLIT: _digits()})
    folder = _locate(name, root)
    try:
        splits = _PUBLISHED[name].read(folder)
    except (*_DAMAGE, pickle.UnpicklingError, struct.error) as error:
        raise SelfsupError(f"Cannot read {name} in {folder}: {error}. Download it again.") from None
    return Dataset(name, splits)


def _digits() -> ImageSet:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return _labelled(pixels, digits.target, tuple(map(str, range(10))), "digits")
