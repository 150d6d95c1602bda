"""Write weights for another framework, or an ONNX model."""

from typing import Any

from selfsup.cli.options import BATCH_SIZE, IMAGE_SHAPE, RECALL, WEIGHTS, Either, Group, Option
from selfsup.storage.file_kinds import FORMATS

EXAMPLE = "selfsup export work_dirs/simclr backbone.pth --format torchvision"
_POSTPROCESS: dict[str, Any] = {"dest": "postprocess", "action": "store_const"}
OPTIONS = [
    WEIGHTS,
    Option("out", "the file, or for transformers the folder, to write; OUT.json describes it"),
    Option("--format", "default: onnx if OUT ends in .onnx, else native", choices=FORMATS),
    Option(
        "--recipe",
        "the config written for mmdet and detectron2: Mask R-CNN FPN on COCO (default), or Faster "
        "R-CNN C4 on VOC",
        choices=("coco", "voc"),
    ),
    Group(
        "ONNX",
        IMAGE_SHAPE.but("default: the size it was trained at; HxW fixes a detector's input"),
        Either(
            Option("--dynamic-size", "accept any size (a detector's default)", action="store_true"),
            Option("--fixed-size", "accept one size", dest="dynamic_size", action="store_false"),
        ),
        BATCH_SIZE.but("fix the batch size (default: dynamic)"),
        Option("--precision", "default: fp32", choices=("fp32", "fp16", "int8")),
        Option("--calibration", "your own images, to set the int8 ranges", metavar="IMAGES"),
        Option("--calibration-images", "how many of them to use (default: 64)", type=int),
        Option("--symmetric", "int8 with zero points of 0, for TensorRT", action="store_true"),
        Either(
            Option("--no-nms", "output all candidate boxes", const="decode", **_POSTPROCESS),
            Option("--no-postprocess", "output the raw head values", const="none", **_POSTPROCESS),
        ),
        RECALL,
        Option("--no-fuse", "do not fold BatchNorm away", dest="fuse", action="store_false"),
        Option("--backbone-only", "leave out the model's head", action="store_true"),
        Option("--opset", "the operator set, 17 to 20 (default: 17)", type=int),
    ),
]


def run(**options: Any) -> None:
    from selfsup.api.export import export

    export(**options)
