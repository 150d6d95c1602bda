"""Tiny models for deployment tests: checkpoints of ours, and ONNX graphs as others make them."""

import json

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from selfsup.registry import MODELS
from selfsup.storage.checkpoint import save_checkpoint

CONVNET = dict(type="convnet", widths=(8, 16, 16, 32))
VIT = dict(type="vit_tiny", depth=1, dim=24, patch_size=8, image_size=32)
# Thresholds are low enough for untrained heads to find something.
DETECTORS = {
    "FCOS": dict(channels=64, head_convs=1, score_threshold=0.05, strides=(8, 16, 32)),
    "LightDetector": dict(channels=32, score_threshold=0.005),
    "RetinaNet": dict(channels=32, head_convs=1, score_threshold=0.005, strides=(8, 16, 32, 64)),
    "FasterRCNN": dict(channels=32, hidden=32, proposals=(40, 40)),
    "MaskRCNN": dict(channels=32, hidden=32, proposals=(40, 40), mask_convs=1),
}


def checkpoint(path, **config):
    torch.manual_seed(0)
    model = MODELS.build(config)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d | torch.nn.BatchNorm1d):
                module.running_mean.normal_(std=0.1)  # so that fusing has something to get wrong
                module.running_var.uniform_(0.1, 0.3)
    save_checkpoint({"model": config, "state_dict": model.state_dict()}, path)
    return path


def detector(folder, kind, backbone=CONVNET, **changes):
    return checkpoint(
        folder / f"{kind}.pth",
        type=kind,
        backbone=backbone,
        classes=["ant", "bee", "cat"],
        category_ids=[0, 3, 7],
        preprocessing=dict(image_size=96),
        max_detections=12,
        **{**DETECTORS[kind], **changes},
    )


def pretrained(folder, backbone=CONVNET, **preprocessing):
    preprocessing = dict(image_size=32, crop_ratio=1.0, **preprocessing)
    path = folder / "pretrained.pth"
    return checkpoint(path, type="SimCLR", backbone=backbone, preprocessing=preprocessing)


def classifier(folder, backbone=CONVNET):
    return checkpoint(
        folder / "classifier.pth",
        type="Classifier",
        backbone=backbone,
        classes=["blue", "green", "red"],
        feature_norm=True,
        preprocessing=dict(image_size=32, crop_ratio=1.0),
    )


def graph(path, nodes, inputs, outputs, **weights):
    """`inputs` and `outputs` map a name to a shape, or to (shape, type)."""

    def ports(shapes):
        typed = {
            k: v if isinstance(v, tuple) else (v, TensorProto.FLOAT) for k, v in shapes.items()
        }
        return [helper.make_tensor_value_info(k, kind, shape) for k, (shape, kind) in typed.items()]

    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()]
    body = helper.make_graph(nodes, "test", ports(inputs), ports(outputs), tensors)
    onnx.save(
        helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path


def channel_means(path, shape=("n", 3, 16, 16), axes=(2, 3)):
    nodes = [helper.make_node("ReduceMean", ["x"], ["y"], axes=list(axes), keepdims=0)]
    return graph(path, nodes, {"x": list(shape)}, {"y": [shape[0], 3]})


def segmenter(path, shape=("n", 3, "h", "w")):
    kernel = np.random.default_rng(0).normal(size=(16, 3, 3, 3)).astype(np.float32)
    nodes = [helper.make_node("Conv", ["x", "kernel"], ["y"], pads=[1] * 4)]
    return graph(path, nodes, {"x": list(shape)}, {"y": [shape[0], 16, *shape[2:]]}, kernel=kernel)


def detr(path, names, boxes, logits, shape=("n", 3, 32, 32), mask=False):
    """Gives these (Q, 4) boxes and (Q, C) logits for every image."""
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["mean"], axes=[1, 2, 3]),
        helper.make_node("Reshape", ["mean", "column"], ["flat"]),
        helper.make_node("Mul", ["flat", "zero"], ["zeros"]),
        helper.make_node("Add", ["zeros", "box_values"], [names[0]]),
        helper.make_node("Add", ["zeros", "logit_values"], [names[1]]),
    ]
    inputs = {"input": list(shape)}
    if mask:
        inputs["pixel_mask"] = ([shape[0], *shape[2:]], TensorProto.INT64)
    boxes, logits = np.float32(boxes), np.float32(logits)
    outputs = {names[0]: [shape[0], *boxes.shape], names[1]: [shape[0], *logits.shape]}
    constants = dict(column=np.array([-1, 1, 1]), zero=np.float32(0))
    return graph(path, nodes, inputs, outputs, box_values=boxes, logit_values=logits, **constants)


def coco_set(folder, pictures, objects, categories):
    """`objects` has a list of (category id, x1, y1, x2, y2) for each picture."""
    (folder / "val").mkdir(parents=True)
    images, annotations = [], []
    for number, (picture, found) in enumerate(zip(pictures, objects), 1):
        Image.fromarray(picture).save(folder / "val" / f"{number}.png")
        height, width = picture.shape[:2]
        images.append(dict(id=number, file_name=f"{number}.png", width=width, height=height))
        for category, x1, y1, x2, y2 in found:
            box = [float(value) for value in (x1, y1, x2 - x1, y2 - y1)]
            entry = dict(image_id=number, category_id=int(category), bbox=box)
            annotations.append(dict(id=len(annotations) + 1, **entry))
    named = [dict(id=number, name=name) for number, name in categories.items()]
    content = dict(images=images, annotations=annotations, categories=named)
    (folder / "val" / "_annotations.coco.json").write_text(json.dumps(content))
    return folder


def colour_folders(folder, counts=(("train", 21), ("val", 3))):
    """Noisy red, green and blue pictures in class folders."""
    generator = np.random.default_rng(0)
    for split, count in counts:
        for channel, name in enumerate(("red", "green", "blue")):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(0, 60, (32, 32, 3), np.uint8)
                pixels[..., channel] += 180
                Image.fromarray(pixels).save(folder / split / name / f"{number}.png")
    return folder
