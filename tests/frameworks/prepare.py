"""Write exports, the feature maps that they should give, and tiny COCO and VOC sets."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from selfsup.api.export import export
from selfsup.console import logger
from selfsup.models.model import Model
from selfsup.storage.export import save_native
from selfsup.storage.preprocessing import Preprocessing
from selfsup.weights.load import load_backbone

SIDE = 96
VOC_OBJECT = (
    "<object><name>cat</name><pose>Left</pose><truncated>0</truncated><difficult>0</difficult>"
    "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def unusual_backbone(name, path):
    """Random weights in which no norm is the identity, with their own mean and std."""
    backbone = load_backbone(f"random:{name}").train()
    with torch.no_grad():
        for module in backbone.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.1, 0.4)
                module.bias.uniform_(-0.1, 0.3)
                module.momentum = 1.0
        backbone(torch.randn(4, 3, SIDE, SIDE))
    preprocessing = Preprocessing(mean=(0.6, 0.5, 0.3), std=(0.2, 0.25, 0.3))
    save_native(backbone.spec, backbone.state_dict(), preprocessing, path)
    return path


def write_sets(root, random):
    images, annotations = [], []
    coco, voc = root / "coco", [root / "VOCdevkit" / f"VOC{year}" for year in (2007, 2012)]
    for i in range(1, 5):
        x, y = (int(value) for value in random.integers(4, 40, 2))
        image = Image.fromarray(random.integers(0, 128, (SIDE, SIDE, 3), dtype=np.uint8))
        ImageDraw.Draw(image).rectangle((x, y, x + 50, y + 50), fill="red")
        folders = [coco / "train2017", coco / "val2017", *(year / "JPEGImages" for year in voc)]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{i}.jpg")
        images.append({"id": i, "file_name": f"{i}.jpg", "width": SIDE, "height": SIDE})
        outline = [x, y, x + 50, y, x + 50, y + 50, x, y + 50]
        shape = {"bbox": [x, y, 50, 50], "area": 2500, "segmentation": [outline]}
        annotations.append({"id": i, "image_id": i, "category_id": 1, "iscrowd": 0, **shape})
        size = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>"
        box = VOC_OBJECT.format(x, y, x + 50, y + 50)
        for year in voc:
            write(year / "Annotations" / f"{i}.xml", f"<annotation>{size}{box}</annotation>")
    for split in ("trainval", "test"):
        for year in voc:
            write(year / "ImageSets" / "Main" / f"{split}.txt", "1\n2\n3\n4\n")
    content = {"info": {}, "images": images, "annotations": annotations}
    content["categories"] = [{"id": 1, "name": "person"}]
    for split in ("train", "val"):
        write(coco / "annotations" / f"instances_{split}2017.json", json.dumps(content))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=("detectron2", "mmdet"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", help="a ResNet-50 to use instead of a random one")
    options = parser.parse_args()
    folder = options.folder
    logger.setLevel("WARNING")
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    write_sets(folder / "data", random)
    pixels = random.integers(0, 256, (128, 160, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / "probe.png")
    resnet50 = options.weights or unusual_backbone("resnet50", folder / "r50")
    usual = ".pkl" if options.framework == "detectron2" else ".pth"
    cases = [
        (f"resnet50_voc{usual}", resnet50, "voc"),
        (f"resnet50_coco{usual}", resnet50, "coco"),
        ("resnet18_coco.pth", unusual_backbone("resnet18", folder / "r18"), "coco"),
        ("resnext50_coco.pth", unusual_backbone("resnext50_32x4d", folder / "x50"), "coco"),
    ]
    for name, weights, recipe in cases:
        export(weights, folder / name, options.framework, recipe=recipe)
        backbone = load_backbone(weights)
        model = Model(backbone=backbone, preprocessing=backbone.preprocessing.to_dict())
        with torch.no_grad():
            batch = model.normalize(torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous())
            maps = [one.numpy() for one in backbone.feature_maps(batch)]
        np.savez(folder / f"{name}.npz", *maps)


if __name__ == "__main__":
    main()
