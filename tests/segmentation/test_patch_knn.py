import math

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor

from selfsup.api.probe import probe
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from selfsup.evaluation.patch_knn import PatchKNN, draw_patches, patch_pixels
from selfsup.models.model import Model
from selfsup.tasks.segmentation.patches import PatchPass, patch_colours
from selfsup.weights.load import load_backbone
from tests.detection_sets import coco_set
from tests.mask_sets import mask_set, scene
from tests.processes import on_processes
from tests.tiny import BACKBONE, train_tiny, validated_at

VIT = {"type": "vit_tiny", "dim": 16, "depth": 1, "heads": 2, "patch_size": 3, "image_size": 27}


def score(data, backbone, tile=None, **options):
    torch.manual_seed(0)
    patches = PatchPass([PatchKNN(**options)], DataSettings(str(data), tile=tile), workers=0)
    return patches.run(Model(backbone=backbone).eval()).get("patch_knn_mIoU")


def test_votes_are_a_softmax_over_the_nearest_cosines():
    generator = torch.Generator().manual_seed(0)
    queries, bank, shares = (
        torch.randn(shape, generator=generator) for shape in ((9, 6), (200, 6), (200, 4))
    )
    oracle = KNeighborsRegressor(30, metric="cosine", weights=lambda far: np.exp(-far / 0.02))
    expected = oracle.fit(bank.numpy(), shares.numpy()).predict(queries.numpy())
    np.testing.assert_allclose(PatchKNN().vote(queries, bank, shares), expected, atol=1e-4)


def test_a_patch_counts_its_own_labelled_pixels():
    mask = np.array([[0, 0, 1], [0, -1, 1], [-1, -1, 2]])
    pixels = patch_pixels(mask, (2, 2), (2, 2), 3)
    assert pixels.tolist() == [[3, 0, 0], [0, 2, 0], [0, 0, 0], [0, 0, 1]]
    assert draw_patches(pixels, 9, np.random.default_rng(0)).tolist() == [0, 1, 3]
    assert len(draw_patches(pixels, 2, np.random.default_rng(0))) == 2


@pytest.mark.parametrize("backbone", [BACKBONE, VIT])
def test_colours_are_told_apart_even_when_shrunk(shapes, backbone):
    assert score(shapes, backbone) > score(shapes, backbone, image_size=24, bank_size=600) > 50


def test_tiles_keep_what_shrinking_loses(shapes):
    assert (
        score(shapes, BACKBONE, tile=16, image_size=16) > score(shapes, BACKBONE, image_size=16) + 5
    )


def test_dead_features_score_low_and_broken_ones_nothing(segmenter, shapes):
    backbone = load_backbone(str(segmenter))
    assert score(shapes, backbone) > 75
    for parameter in backbone.parameters():
        parameter.data.zero_()
    assert score(shapes, backbone) < 34
    next(backbone.parameters()).data.fill_(math.nan)
    assert math.isnan(score(shapes, backbone))


def test_the_score_is_the_same_on_two_processes(tmp_path):
    data = mask_set(tmp_path, train=10, val=10)
    assert on_processes(2, score, data, BACKBONE)[0] == score(data, BACKBONE)


def test_boxes_serve_as_masks(tmp_path):
    coco_set(tmp_path)
    assert score(tmp_path, BACKBONE) > 50


def test_wrong_uses_are_explained(segmenter, shapes, splits):
    with pytest.raises(SelfsupError, match="not a segmentation set"):
        probe(str(segmenter), splits, evaluators=["PatchKNN"])
    with pytest.raises(SelfsupError, match="2 feature maps"):
        score(shapes, BACKBONE, levels=[5])
    with pytest.raises(SelfsupError, match="use the PatchKNN"):
        probe(str(segmenter), shapes, evaluators=["MeanIoU"])


def test_components_give_a_class_one_colour_across_pictures(segmenter):
    pictures, masks = zip(*map(scene, range(3)))
    drawn = patch_colours(Model(backbone=load_backbone(str(segmenter))).eval(), pictures)
    means = np.array([[d[m == c].mean(0) for c in range(3)] for d, m in zip(drawn, masks)])
    apart = np.linalg.norm(means[:, :, None] - means.mean(0), axis=-1)
    assert (apart.argmin(-1) == range(3)).all()


def test_it_is_the_default_on_masks(segmenter, shapes, splits, tmp_path):
    scores = probe(str(segmenter), shapes)
    assert scores["patch_knn_mIoU_low"] < scores["patch_knn_mIoU"] < scores["patch_knn_mIoU_high"]
    run = train_tiny(splits, tmp_path, options={"report": True}, val_data=str(shapes), epochs=1)
    assert validated_at(run.history, "val/patch_knn_mIoU") == [0, 6]
    assert "principal components" in (tmp_path / "report.html").read_text()
