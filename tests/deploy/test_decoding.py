import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms, box_convert

from selfsup.storage.preprocessing import Preprocessing
from selfsup.tasks.base import build_pipeline
from selfsup.tasks.description import Description
from selfsup.tasks.detection import box_ops, decoding
from selfsup.tasks.ports import Port, Signature

seeds = st.integers(0, 10_000)


@given(seeds, st.integers(1, 40), st.integers(1, 30), st.floats(0.1, 0.9))
def test_nms_in_the_graph_and_on_the_host_equals_torchvision_s(seed, count, limit, iou):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(2, count, 2, generator=generator) * 20
    boxes = torch.cat([corners, corners + 5 + 20 * torch.rand(2, count, 2, generator=generator)], 2)
    scores = 0.01 + torch.rand(2, count, generator=generator)
    labels = torch.randint(3, (2, count), generator=generator)
    batch = box_ops.suppress(boxes, scores, labels, iou, limit)
    for image in range(2):
        given_ = {"boxes": boxes[image], "scores": scores[image], "labels": labels[image]}
        kept = batched_nms(*given_.values(), iou)[:limit]
        host = decoding.suppress({k: v.numpy() for k, v in given_.items()}, iou, limit)
        for (name, values), traced in zip(given_.items(), batch):
            np.testing.assert_array_equal(host[name], values[kept])
            np.testing.assert_array_equal(traced[image, : len(kept)], values[kept])
        assert (batch[2][image, len(kept) :] == -1).all()


@given(seeds, st.integers(1, 120), st.integers(2, 6))
def test_detr_rules_equal_their_definitions(seed, queries, classes):
    generator = torch.Generator().manual_seed(seed)
    boxes = torch.rand(queries, 4, generator=generator)
    logits = 3 * torch.randn(queries, classes, generator=generator)
    corners = box_convert(boxes, "cxcywh", "xyxy")

    found = decoding.detr_detections(boxes.numpy(), logits.numpy(), "sigmoid")
    top, places = logits.flatten().topk(min(300, logits.numel()))
    np.testing.assert_allclose(found["scores"], top.sigmoid(), atol=1e-6)
    np.testing.assert_allclose(found["boxes"], corners[places // classes], atol=1e-6)
    np.testing.assert_array_equal(found["labels"], places % classes)

    found = decoding.detr_detections(boxes.numpy(), logits.numpy(), "softmax")
    scores, labels = logits.softmax(1)[:, :-1].max(1)
    order = np.abs(found["boxes"][:, None] - corners.numpy()).sum(2).argmin(1)
    assert sorted(order) == list(range(queries))
    np.testing.assert_allclose(found["scores"], scores[order], atol=1e-6)
    np.testing.assert_array_equal(found["labels"], labels[order])


@given(
    st.integers(1, 300), st.integers(1, 300), st.sampled_from([(None, None), (64, 96), (96, 32)])
)
def test_any_picture_fits_and_its_corners_come_back(height, width, canvas):
    signature = Signature((Port("images", (None, 3, *canvas)),), ())
    description = Description("detector", Preprocessing(90), ("a",), (1,), size_divisor=32)
    pipeline = build_pipeline(signature, description)
    inputs, frames = pipeline.prepare([np.full((height, width, 3), (255, 0, 0), np.uint8)])
    images = inputs["images"]
    assert images.shape[2:] == canvas or (canvas[0] is None and max(images.shape[2:]) == 96)
    assert images[0, 0, 0, 0] == pytest.approx((1 - 0.485) / 0.229, abs=1e-5)

    limits = box_ops.content_limits(torch.from_numpy(images)).numpy()
    outputs = {
        "boxes": limits * [0, 0, 1, 1],
        "scores": np.ones((1, 1)),
        "labels": np.zeros((1, 1)),
    }
    (found,) = pipeline.finish(outputs, frames)
    np.testing.assert_allclose(found["boxes"], [[0, 0, width, height]])
