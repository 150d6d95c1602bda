"""`select` with a detector or a segmenter, and pre-labels that read back as a set."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from scipy import ndimage

import selfsup
from selfsup.cli.main import main
from selfsup.data.dataset import BOXES, MASKS
from selfsup.data.images import ArraySet
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings
from selfsup.data.writers.outlines import outlines
from selfsup.deploy.loading import open_model
from selfsup.errors import SelfsupError
from selfsup.tasks.detection.answers import BoxAnswerer
from selfsup.tasks.uncertainty import uncertainty_weights
from tests.deploy import models
from tests.mask_sets import mask_set, save, scene, train_segmenter

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

NAMES = ("a/1.png", "b/1.png", "b/1.bmp", "val/zwölf <&> #2.png", "turned.jpg")
STEMS = ("a_1", "b_1", "b_1_2", "val_zwölf _ _2", "turned")


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return models.detector(tmp_path_factory.mktemp("detector"), "FCOS")


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter")
    return train_segmenter(mask_set(folder / "set"), folder / "run", iters=25).work_dir


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Paths whose names collide or need escaping. The last image is stored on its side."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES[:-1]):
        save(f"new/{name}", scene(seed)[0])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(scene(9)[0]).save(f"new/{NAMES[-1]}", exif=exif)
    return [f"new/{name}" for name in NAMES]


def read_back(folder, targets):
    """The only split of a set, in the order of STEMS."""
    (found,) = open_dataset(folder, DataSettings(), targets).splits.values()
    stems = [Path(path).stem for path in found.paths()]
    assert sorted(stems) == sorted(STEMS)
    return found.subset(list(map(stems.index, STEMS)))


def edge_of(mask):
    return ndimage.binary_dilation(mask) & ~ndimage.binary_erosion(mask)


def filled(rings, shape):
    """pycocotools' raster of polygons."""
    codes = coco_masks.frPyObjects([np.ravel(ring).tolist() for ring in rings], *shape)
    return coco_masks.decode(coco_masks.merge(codes)) > 0


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_boxes_read_back_as_a_set(detector, images, format):
    everything = selfsup.load_model(detector, threshold=0)(images)
    threshold = float(min(result.scores[0] for result in everything)) + 1e-5
    expected = selfsup.load_model(detector, threshold=threshold)(images)
    counts = [len(result.scores) for result in expected]
    assert min(counts) == 0 < max(counts)
    made = selfsup.predict(detector, images, "draft", format=format, threshold=threshold)
    assert (made.path, made.objects) == (Path("draft"), sum(counts))
    found = read_back("draft", BOXES)
    for path, image, result in zip(images, found.boxes.images, expected):
        assert Path(image.path).read_bytes() == Path(path).read_bytes()
        assert [found.classes[label] for label in image.labels] == result.labels.tolist()
        np.testing.assert_allclose(image.boxes, result.boxes, atol=1 if format == "voc" else 0.02)
    assert selfsup.check("draft")["problems"] == []
    if format == "coco":
        theirs = COCO("draft/annotations/instances_default.json")
        assert [len(theirs.getAnnIds(number)) for number in theirs.getImgIds()] == counts
        assert {0} & set(theirs.getCatIds()) == set()


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_masks_read_back_as_a_set(segmenter, images, format):
    expected = selfsup.load_model(segmenter)(images)
    assert len(np.unique(expected[0].mask)) == 3
    selfsup.predict(segmenter, images, "draft", format=format)
    found = read_back("draft", MASKS)
    assert found.classes == expected[0].classes
    for index, result in enumerate(expected):
        same = found.masks.mask(index) == result.mask
        assert same.mean() >= (1 if format == "voc" else 0.97)


def test_masks_whose_classes_are_numbers_read_back(images, tmp_path):
    settings = dict(type="Segmenter", backbone=models.CONVNET, classes=["0", "1"], channels=8)
    selfsup.predict(models.checkpoint(tmp_path / "s.pth", **settings), images, "a", format="voc")
    assert read_back("a", MASKS).classes == ("0", "1")


def test_instance_masks_become_polygons(images, tmp_path):
    file = models.detector(tmp_path, "MaskRCNN")
    result = selfsup.load_model(file, threshold=0)(images[0])
    selfsup.predict(file, images[0], "draft", format="coco", threshold=0)
    theirs = COCO("draft/annotations/instances_default.json")
    masks = [theirs.annToMask(each) > 0 for each in theirs.anns.values()]
    assert len(masks) == len(result.masks) > 0
    outlined = [(a, b) for a, b in zip(masks, result.masks) if outlines(b)]
    assert outlined and not any(((a != b) & ~edge_of(b)).any() for a, b in outlined)


@given(st.integers(0, 10_000), st.sampled_from([1, 2, 3]))
def test_outlines_differ_from_their_mask_only_at_its_edge(seed, smoothness):
    noise = np.random.default_rng(seed).normal(size=(40, 50))
    mask = ndimage.gaussian_filter(noise, smoothness) > -0.1 / smoothness
    mask[0, :2] = True
    wrong, edge = filled(outlines(mask), mask.shape) != mask, edge_of(mask)
    assert not (wrong & ~edge).any() and wrong.sum() < 0.25 * edge.sum()


def test_outlines_keep_a_frame_and_its_island_exactly():
    mask = np.ones((12, 14), bool)
    mask[2:10, 1:11], mask[4:7, 4:8] = False, True
    assert len(outlines(mask)) == 2 and (filled(outlines(mask), mask.shape) == mask).all()
    assert outlines(mask & False) == []


def test_a_set_replaces_only_its_own_unchanged_self(detector, images):
    selfsup.predict(detector, images, "draft")
    selfsup.predict(detector, images, "draft", format="voc")
    selfsup.predict(detector, images[:1], "draft", format="yolo")
    files = {str(path) for path in Path("draft").rglob("[!.]*") if path.is_file()}
    own = ("images/train/1.png", "labels/train/1.txt", "data.yaml")
    assert files == {f"draft/{name}" for name in own}
    Path("draft/labels/train/1.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(SelfsupError, match=r"1\.txt: it has been changed"):
        selfsup.predict(detector, images[1:], "draft", format="coco")
    with pytest.raises(SelfsupError, match="Unknown --format 'cocoa'"):
        selfsup.predict(detector, images, "other", format="cocoa")


def test_select_with_a_model_writes_no_table_and_goes_on_from_a_set(segmenter, images, capsys):
    for seed in range(8):
        save(f"pool/{seed}.png", scene(seed + 20)[0])
    assert main(["select", str(segmenter), "pool", "--count", "3", "--out", "picks.txt"]) == 0
    assert not Path("picks.csv").exists() and Path("picks.jpg").exists()
    command = capsys.readouterr().out.split("run: selfsup ")[1].split()
    assert main(command) == 0
    first = {Path(path).name for path in Path("picks.txt").read_text().splitlines()}
    assert {path.name for path in Path("DIR/images").iterdir()} == first
    exported = selfsup.export(segmenter, "segmenter.onnx")
    for weights in (segmenter, exported):
        more = {Path(path).name for path in selfsup.select(weights, "pool", 5, labelled="DIR")}
        assert len(more | first) == 8


def test_a_model_does_not_pick_what_it_was_trained_on(segmenter, images):
    learned = segmenter.parent / "set/train/images"
    shutil.copytree(learned, "pool")
    for seed in range(3):
        save(f"pool/new{seed}.png", scene(seed + 20)[0])
    assert sorted(selfsup.select(segmenter, "pool", 3)) == [f"pool/new{n}.png" for n in range(3)]
    assert len(selfsup.select(segmenter, learned, 3)) == 3  # there is nothing else


def test_a_segmenter_is_unsure_of_colours_between_its_classes(segmenter):

    clear, mask = scene(0)
    faint = np.where(mask[..., None] > 0, clear // 2 + 55, clear)
    pool = ArraySet(np.stack([clear, faint]))
    weights = uncertainty_weights(open_model(segmenter), pool, batch_size=None, workers=0)
    assert weights[1] > weights[0] > 0


def test_uncertain_images_come_first_and_variety_still_counts(detector, images, monkeypatch):
    for number in range(12):  # three kinds of picture, one after the other
        colour = np.eye(3)[number // 4] * 200
        noise = np.random.default_rng(number).normal(colour, 30, (32, 40, 3))
        save(f"pool/{number:02}.png", noise.clip(0, 255).astype(np.uint8))
    for unsure in range(3):
        doubts = iter(torch.eye(3)[unsure].repeat_interleave(4).tolist())
        monkeypatch.setattr(BoxAnswerer, "uncertainty", lambda *_, doubts=doubts: next(doubts))
        kinds = [int(Path(path).stem) // 4 for path in selfsup.select(detector, "pool", 6)]
        assert kinds[0] == unsure and set(kinds) == {0, 1, 2}


@pytest.mark.parametrize("bands, dtype, channels", [(3, "uint8", [2, 1, 0]), (4, "uint16", None)])
def test_picked_tiles_hold_the_original_pixels(bands, dtype, channels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scenes").mkdir()
    whole = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (32, 48, bands), dtype)
    np.save("scenes/scene.npy", whole)
    keys = {"data.channels": channels}
    selfsup.select("random:convnet", "scenes", 4, out="p.txt", cfg_options=keys | {"data.tile": 16})
    with open("p.csv") as file:
        paths = [row["path"] for row in csv.DictReader(file)]
    (picks,) = open_dataset("p.csv", DataSettings()).splits.values()
    for index, path in enumerate(paths):
        x, y = map(int, Path(path).stem.split("_")[-3::2])
        np.testing.assert_array_equal(picks.bands(index).values, whole[y : y + 16, x : x + 16])
    assert len(paths) == 4 and len(list(Path().glob("p_previews/*.png"))) == 4 * (bands == 4)
