import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits
from torchvision import datasets

from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from tests.data.pictures import loaded

RNG = np.random.default_rng(0)
CLASSES = [f"class{9 - n}" for n in range(10)]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSUP_DATASETS", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    # torchvision, our oracle, would check the files against the real ones' checksums.
    for oracle in (datasets.CIFAR10, datasets.STL10):
        monkeypatch.setattr(oracle, "_check_integrity", lambda self: True)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)


def noise(*shape):
    return RNG.integers(0, 256, shape, dtype=np.uint8)


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for index, pixels in enumerate(loaded(ours, range(len(ours)))):
        image, label = theirs[index]
        assert np.array_equal(pixels, image.convert("RGB"))
        assert ours.labels is None or ours.labels[index] == label


def python2_batch(rows, labels, label_key):
    """A batch as the authors' Python 2 pickled it: byte strings, and numpy's old module name."""

    def text(value):
        return b"T" + struct.pack("<i", len(value)) + value

    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1"
    array += b"K" + bytes([len(rows)]) + b"M\0\x0c\x86cnumpy\ndtype\nU\2u1K\0K\1\x87R"
    array += (
        b"(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89" + text(rows.tobytes()) + b"tb"
    )
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(label_key.encode()) + numbers + b"u."


CIFARS = {
    "cifar10": (
        datasets.CIFAR10,
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"],
        "labels",
        ("cifar-10-batches-bin", "batches.meta.txt"),
    ),
    "cifar100": (
        datasets.CIFAR100,
        ["train", "test"],
        "fine_labels",
        ("cifar-100-binary", "fine_label_names.txt"),
    ),
}


@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
@pytest.mark.parametrize("name", CIFARS)
def test_cifar_in_both_published_forms(tmp_path, name):
    oracle, files, label_key, (binary_folder, names_file) = CIFARS[name]
    pickled, binary = tmp_path / oracle.base_folder, tmp_path / "other" / binary_folder
    pickled.mkdir()
    binary.mkdir(parents=True)
    (pickled / oracle.meta["filename"]).write_bytes(pickle.dumps({oracle.meta["key"]: CLASSES}, 2))
    (binary / names_file).write_text("\n".join(CLASSES) + "\n\n")
    for file in files:
        rows, labels = noise(3, 3072), noise(3, 1) % 10
        (pickled / file).write_bytes(python2_batch(rows, labels[:, 0].tolist(), label_key))
        coarse = [noise(3, 1)] if name == "cifar100" else []
        np.hstack([*coarse, labels, rows]).tofile(binary / f"{file}.bin")
    for source in (name, name.upper(), pickled, binary.parent, dict(type=name, root="other")):
        splits = open_splits(DataSettings(source=source, watch_test=True))
        assert splits.query_split == "test" and splits.bank.classes == tuple(CLASSES)
        assert_same(splits.train, oracle(tmp_path, train=True))
        assert_same(splits.queries, oracle(tmp_path, train=False))


def test_a_pickle_runs_no_code(tmp_path):
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    for file in ("data_batch_1", "test_batch", "batches.meta"):
        (folder / file).write_bytes(b"cos\nmkdir\n(Vran\ntR.")
    with pytest.raises(SelfsupError, match=r"asks to run os\.mkdir"):
        open_images("cifar10")
    assert not (tmp_path / "ran").exists()


def test_stl10_pretrains_on_its_unlabelled_images_too(tmp_path):
    folder = tmp_path / "stl10_binary"
    folder.mkdir()
    (folder / "class_names.txt").write_text("\n".join(CLASSES))
    for split in ("train", "test", "unlabeled"):
        noise(3, 3, 96, 96).tofile(folder / f"{split}_X.bin")
        np.array([1, 10, 4], np.uint8).tofile(folder / f"{split}_y.bin")
    splits = open_splits(DataSettings(source="stl10", watch_test=True))
    assert_same(splits.train, datasets.STL10(tmp_path, "train+unlabeled"))
    assert_same(splits.bank, datasets.STL10(tmp_path, "train"))
    assert_same(splits.queries, datasets.STL10(tmp_path, "test"))
    assert splits.queries.labels.tolist() == [0, 9, 3]


def test_fashion_mnist_compressed_or_not(tmp_path):
    raw, packed = tmp_path / "tv/FashionMNIST/raw", tmp_path / "fashion-mnist"
    raw.mkdir(parents=True)
    packed.mkdir()
    for prefix in ("train", "t10k"):
        for name, data in {
            "images-idx3": struct.pack(">4I", 2051, 3, 28, 28) + noise(3, 28, 28).tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, 3) + bytes([9, 0, 3]),
        }.items():
            (raw / f"{prefix}-{name}-ubyte").write_bytes(data)
            (packed / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    for source in (raw, "FashionMNIST"):
        splits = open_splits(DataSettings(source=source, watch_test=True))
        assert list(splits.bank.classes) == datasets.FashionMNIST.classes
        assert_same(splits.queries, datasets.FashionMNIST(tmp_path / "tv", train=False))
    (packed / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(99))[:20])
    with pytest.raises(SelfsupError, match="Download it again"):
        open_images("fashion-mnist")


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist"
)
def test_debians_fashion_mnist():
    splits = open_splits(DataSettings(source="fashion-mnist", watch_test=True))
    assert np.bincount(splits.bank.labels).tolist() == [6000] * 10
    assert np.bincount(splits.queries.labels).tolist() == [1000] * 10
    assert np.shape(loaded(splits.train, [0, 5])) == (2, 28, 28, 3)


def test_digits():
    images, digits = open_images("digits"), load_digits()
    assert np.array_equal(images.labels, digits.target)
    assert (
        np.abs(np.stack(loaded(images, range(1797)))[..., 1] / 255 - digits.images / 16).max()
        < 0.002
    )


def test_a_missing_set_says_how_to_get_it(tmp_path):
    with pytest.raises(SelfsupError, match=rf"cifar-100-python\.tar\.gz in {tmp_path}"):
        open_images("cifar100")
