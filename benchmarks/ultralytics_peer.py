"""Train Ultralytics' YOLO11 neck and head over a ResNet-18, and write its boxes for some images.

    PYTHON benchmarks/ultralytics_peer.py JOB.json

`speed.py` writes the job, and runs this in Ultralytics' own environment, which needs no selfsup.
"""

import json
import sys
from pathlib import Path

import torch
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

# The best of the settings that were tried on the validation split: see docs/benchmarks.md.
SETTINGS = {"batch": 8, "nbs": 8, "warmup_epochs": 0.3, "mosaic": 0.0, "scale": 0.3}
SETTINGS |= {"optimizer": "AdamW", "lr0": 0.002, "warmup_bias_lr": 0.0, "freeze": 1}
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
BACKBONE = [
    [-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]],
    *([0, 1, "Index", [width, place]] for width, place in ((128, 6), (256, 7), (512, 8))),
]
UPSAMPLE = [-1, 1, "nn.Upsample", [None, 2, "nearest"]]


def head(width):
    """The paths of YOLO11's head, down and up again. `width` is that of its finest level."""

    def merged(other, channels):
        return [[[-1, other], 1, "Concat", [1]], [-1, 1, "C3k2", [channels, False]]]

    return [
        [-1, 1, "SPPF", [4 * width, 5]],
        *(UPSAMPLE, *merged(2, 2 * width), UPSAMPLE, *merged(1, width)),
        *([-1, 1, "Conv", [width, 3, 2]], *merged(7, 2 * width)),
        *([-1, 1, "Conv", [2 * width, 3, 2]], *merged(4, 4 * width)),
        [[10, 13, 16], 1, "Detect", ["nc"]],
    ]


def main():
    job = json.loads(Path(sys.argv[1]).read_text())
    folder = Path(job["folder"])

    class Trainer(DetectionTrainer):
        def get_model(self, cfg=None, weights=None, verbose=True):
            torch.set_num_threads(job["threads"])
            model = super().get_model(
                {"nc": 1, "backbone": BACKBONE, "head": head(64)}, None, False
            )
            state = torch.load(job["backbone"])
            # Ultralytics' pixels go from 0 to 1, so the first layer takes over the normalisation.
            state["conv1.weight"] /= STD
            state["bn1.running_mean"] += (state["conv1.weight"] * MEAN).sum((1, 2, 3))
            resnet = model.model[0].m
            resnet.load_state_dict(dict(zip(resnet.state_dict(), state.values(), strict=True)))
            for norm in (each for each in resnet.modules() if hasattr(each, "eps")):
                norm.eps = 1e-5  # Ultralytics sets another than these weights were trained with
            return model

    fixed = {"model": "yolo11n.yaml", "project": str(folder), "cache": "ram", "channels_last": True}
    unneeded = dict.fromkeys(("val", "plots", "pretrained", "deterministic"), False)
    trainer = Trainer(overrides=fixed | unneeded | SETTINGS | job["settings"])
    trainer.train()
    model, found = YOLO(trainer.last), []
    for path in job["images"]:
        size, device = trainer.args.imgsz, trainer.args.device
        (result,) = model(path, imgsz=size, device=device, conf=0.001, max_det=100, verbose=False)
        found.append(result.boxes.data.tolist())  # corners, score, class
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
