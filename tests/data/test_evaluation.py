import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import top_k_accuracy_score
from torchvision import transforms

from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.images import ArraySet
from selfsup.data.opening import open_images
from selfsup.data.pixels.resize import center_view
from selfsup.data.settings import DataSettings
from selfsup.data.store.cache import CachedSet
from selfsup.engine.validation.own_scores import OwnScores
from selfsup.errors import SelfsupError
from selfsup.storage.preprocessing import Preprocessing
from tests.data.pictures import class_folders, picture, write_images

SMALL = Preprocessing(image_size=14, crop_ratio=0.875)
WHOLE = SMALL.for_new_model(14, None)


def evaluate(dataset, scores, **eval_param):
    """What ValidateHook reports for a model that gives these scores."""
    model = torch.nn.Linear(1, 1)
    model.forward = lambda **_: {"head0": scores}
    options = dict(logger=None, batch_size=len(dataset), workers=0, shared=False)
    return dict(OwnScores(dataset, eval_param=eval_param, **options).run(model))


@given(st.integers(6, 90), st.integers(6, 90), st.booleans())
def test_the_view_is_torchvisions(width, height, pillow):
    noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8)
    theirs = transforms.CenterCrop(14)(transforms.Resize(16)(Image.fromarray(noise)))
    assert np.abs(center_view(noise, SMALL, pillow) - np.asarray(theirs, dtype=int)).max() <= 1


@given(st.integers(6, 90), st.integers(6, 90), st.booleans())
def test_the_whole_view_is_pillows(width, height, pillow):
    noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8)
    theirs = Image.fromarray(noise).resize((14, 14), Image.Resampling.BILINEAR)
    assert np.abs(center_view(noise, WHOLE, pillow) - np.asarray(theirs, dtype=int)).max() <= 1


def test_a_thin_strip_keeps_its_centre():
    strip = np.zeros((1, 2_000_000, 3), np.uint8)
    strip[:, 999_990:1_000_010] = 200
    assert (center_view(strip, Preprocessing()) == 200).all()


def test_batches_are_red_first_channels_last_and_labelled():
    pixels = np.zeros((3, 20, 30, 3), np.uint8)
    pixels[..., 0] = 255
    batch = EvaluationSet(ArraySet(pixels, np.array([1, 0, 1]), "ab"), SMALL).batch([2, 1])
    assert batch["inputs"].shape == (2, 3, 14, 14) and batch["inputs"].dtype == torch.uint8
    assert batch["inputs"].is_contiguous(memory_format=torch.channels_last)
    assert batch["inputs"].flatten(2).unique(dim=2).tolist() == [[[255], [0], [0]]] * 2
    assert batch["labels"].tolist() == [1, 0] and batch["index"].tolist() == [2, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sizes", [[(90, 70)] * 2, [(90, 70), (9, 12), (16, 16), (33, 130)]])
@pytest.mark.parametrize("view", [SMALL, WHOLE])
def test_the_cache_changes_no_pixel(tmp_path, sizes, view):
    for n, size in enumerate(sizes):
        Image.fromarray(picture(n, *size)).save(tmp_path / f"{n}.jpg")
    with_cache, without = (
        EvaluationSet(open_images(tmp_path), view, DataSettings(cache_mb=mb)) for mb in (None, 0)
    )
    assert isinstance(with_cache.images, CachedSet) and not isinstance(without.images, CachedSet)
    every = range(len(sizes))
    assert torch.equal(with_cache.batch(every)["inputs"], without.batch(every)["inputs"])


@pytest.mark.parametrize("cache_mb", [None, 0])
def test_an_unreadable_image_is_an_error_unless_allowed(tmp_path, cache_mb):
    write_images(tmp_path, class_folders({"a": 2, "b": 1}))
    (tmp_path / "a/1.png").write_bytes(b"junk")
    strict, lenient = (
        EvaluationSet(
            open_images(tmp_path), SMALL, DataSettings(cache_mb=cache_mb, skip_unreadable_val=skip)
        )
        for skip in (False, True)
    )
    with pytest.raises(SelfsupError, match=r"a/1\.png.*skip_unreadable_val"):
        strict.batch([0, 1, 2])
    batch = lenient.batch([0, 1, 2])
    assert batch["index"].tolist() == [0, 2] and batch["labels"].tolist() == [0, 1]
    assert torch.equal(batch["inputs"], strict.batch([0, 2])["inputs"])
    assert [path for path, _ in batch["skipped"]] == [f"{tmp_path}/a/1.png"]
    assert lenient.batch([1])["inputs"].shape == (0, 3, 14, 14)
    assert evaluate(lenient, torch.eye(2), topk=1) == {"head0_top1": 100}


def scored(labels, classes):
    return EvaluationSet(ArraySet(np.zeros((len(labels), 1, 1), np.uint8), labels, classes), SMALL)


def test_top_k_agrees_with_scikit_learn():
    labels, scores = np.arange(80) % 8, np.random.default_rng(0).normal(size=(80, 8))
    dataset = scored(labels, "abcdefgh")
    assert evaluate(dataset, torch.from_numpy(scores), topk=(1, 5, 20)) == pytest.approx(
        {
            "head0_top1": 100 * top_k_accuracy_score(labels, scores, k=1),
            "head0_top5": 100 * top_k_accuracy_score(labels, scores, k=5),
            "head0_top20": 100,
        }
    )
    assert evaluate(dataset, torch.full((80, 8), torch.nan))["head0_top5"] == 0
    with pytest.raises(SelfsupError, match="each of the 80 images"):
        evaluate(dataset, torch.zeros(79, 8))


def test_several_labels_give_map_without_the_ignored():
    dataset = scored(np.array([[1, 0], [-1, 1], [0, 0]], np.int8), "ab")
    scores = torch.tensor([[0.5, 0.9], [0.9, 0.5], [0.1, 0.1]])
    assert evaluate(dataset, scores) == {"head0_mAP": 75}
    assert np.isnan(evaluate(dataset, scores * torch.nan)["head0_mAP"])
