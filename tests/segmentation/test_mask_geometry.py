import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, jaccard_score
from torch.nn import functional as F

from selfsup.data import geometry
from selfsup.data.batches.base import Moment
from selfsup.data.batches.masks import SegmentationDataset
from selfsup.data.geometry import Windows
from selfsup.data.settings import DataSettings
from selfsup.evaluation.overlap import MeanIoU, Overlaps, count_pixels
from selfsup.ops.distributed import rank
from selfsup.tasks.segmentation.pipeline import likeliest
from selfsup.tasks.segmentation.segmenter import pixel_losses
from tests.mask_sets import COLOURS, save
from tests.processes import on_processes

sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))


@given(sizes, sizes, st.floats(0, 0.9))
def test_windows_put_every_pixel_back_in_its_place(size, window, overlap):
    image, windows = np.arange(size[0] * size[1]).reshape(size), Windows(window, overlap)
    parts = [image[region] for region, _ in windows.cut(size)]
    assert {part.shape for part in parts} == {tuple(map(min, size, window))}
    assert sum(image[own].size for _, own in windows.cut(size)) == image.size
    np.testing.assert_array_equal(windows.join(size, parts), image)


def test_a_window_does_not_answer_for_its_rim():
    for (window, _), (own, _) in Windows((20, 1), 0.2).cut((100, 1))[1:-1]:
        assert min(own.start - window.start, window.stop - own.stop) >= 2


@given(sizes)
def test_logits_are_enlarged_before_the_best_is_taken(size):
    logits = torch.randn(1, 5, 7, 9, generator=torch.Generator().manual_seed(0))
    size = size[0] + 7, size[1] + 9
    expected = F.interpolate(logits, size, mode="bilinear")[0].argmax(0).numpy()
    assert (likeliest(logits[0].numpy(), size) != expected).mean() < 0.002


@given(sizes)
def test_masks_are_resized_as_by_the_nearest_centre(size):
    mask = np.arange(32 * 16, dtype=np.float32).reshape(32, 16)
    found = geometry.resize_mask(mask, size)
    rows, columns = ((np.arange(n) + 0.5) * old / n for n, old in zip(size, mask.shape))
    np.testing.assert_array_equal(found, mask[np.ix_(rows.astype(int), columns.astype(int))])


@given(st.integers(0, 1000))
def test_scores_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, found = rng.integers(-1, 3, (4, 6, 5)), rng.integers(0, 4, (4, 6, 5))
    counts = np.stack([count_pixels(a, b, 5) for a, b in zip(truth, found)])
    scores, pair = MeanIoU()(Overlaps(counts, "abcde")), (truth[truth >= 0], found[truth >= 0])
    assert scores["mIoU"] == pytest.approx(100 * jaccard_score(*pair, average="macro"))
    assert scores["mDice"] == pytest.approx(100 * f1_score(*pair, average="macro"))
    assert scores["class_IoU_b"] == pytest.approx(100 * jaccard_score(*pair, average=None)[1])
    assert scores["pixel_accuracy"] == pytest.approx(100 * np.mean(pair[0] == pair[1]))
    assert "class_IoU_e" not in scores


def logits_and_labels():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(-1, 3, (4, 5, 6), generator=generator)
    labels[0] = -1
    return torch.randn(4, 3, 5, 6, generator=generator, requires_grad=True), labels


def test_losses_equal_torch_and_segmentation_models():
    logits, labels = logits_and_labels()
    entropy, dice = pixel_losses(logits, labels)
    torch.testing.assert_close(entropy, F.cross_entropy(logits, labels, ignore_index=-1))
    assert sum(pixel_losses(logits[:1], labels[:1])) == 0
    losses = pytest.importorskip("segmentation_models_pytorch.losses")
    torch.testing.assert_close(dice, losses.DiceLoss("multiclass", ignore_index=-1)(logits, labels))


def gradient(part=None):
    logits, labels = logits_and_labels()
    part = part or slice(2 * rank(), 2 * rank() + 2)
    sum(pixel_losses(logits[part], labels[part])).backward()
    return logits.grad


def test_two_processes_have_the_gradient_of_one():
    torch.testing.assert_close(sum(on_processes(2, gradient)) / 2, gradient(slice(0, 4)))


@pytest.mark.parametrize("scale", [1, 1.5])
def test_crops_keep_masks_on_their_pixels(shapes, scale):
    data = DataSettings(str(shapes), image_size=48)
    crops = SegmentationDataset(data=data, scale=scale, turns=True, jitter=0)
    batch = crops.batch(range(64), Moment())
    pixels, labels = batch["inputs"].permute(0, 2, 3, 1).numpy(), batch["labels"].numpy()
    nearest = np.abs(pixels[..., None, :] - COLOURS).sum(-1).argmin(-1)
    assert set(np.unique(labels)) == {-1, 0, 1, 2}
    assert (nearest == labels)[labels >= 0].mean() > 0.985
    assert torch.equal(crops.batch([7], Moment())["inputs"][0], batch["inputs"][7])
    assert not torch.equal(crops.batch([7], Moment(epoch=1))["inputs"][0], batch["inputs"][7])


@pytest.mark.parametrize(("stripe", "scale"), [(64, "fit"), (3, 1.0)])
def test_large_images_are_shrunk_only_if_masks_lose_nothing(tmp_path, stripe, scale):
    mask = np.tile(np.arange(256) // stripe % 2, (200, 1)).astype(np.uint8)
    for name in "ab":
        save(tmp_path / "images" / f"{name}.png", mask * 200)
        save(tmp_path / "masks" / f"{name}.png", mask)
    assert SegmentationDataset(data=DataSettings(str(tmp_path), image_size=64)).scale == scale


def test_balanced_crops_show_a_rare_class_often(tmp_path):
    mask = np.zeros((256, 256), np.uint8)
    mask[200:216, 30:46] = 1
    for split, shade in (("train", 0), ("val", 9)):
        save(tmp_path / split / "images" / "a.png", COLOURS[mask].astype(np.uint8) + shade)
        save(tmp_path / split / "masks" / "a.png", mask)

    def share_with_it(balance):
        data = DataSettings(str(tmp_path), image_size=32)
        crops = SegmentationDataset(data=data, scale=1, balance=balance)
        return (crops.batch(range(400), Moment())["labels"] == 1).flatten(1).any(1).float().mean()

    assert share_with_it(0) < 0.08
    assert share_with_it(0.5) == pytest.approx(0.5 * 0.5, abs=0.08)  # one class in two
