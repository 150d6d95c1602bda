"""A ResNet for detectron2 or MMDetection: the weights, and a config that matches them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from selfsup.backbones.base import Backbone
from selfsup.backbones.resnet import ResNet
from selfsup.errors import SelfsupError, suggest
from selfsup.storage.array_pickle import write_array_pickle
from selfsup.storage.atomic import write_text
from selfsup.storage.checkpoint import save_tensors
from selfsup.storage.outputs import final_path
from selfsup.storage.recipes import config_root
from selfsup.weights import layouts
from selfsup.weights.exporters.classification import refusal, require_three_channels, state_of

RECIPES = {"coco": "mask_rcnn_r50_fpn_coco", "voc": "faster_rcnn_r50_c4_voc"}


def export_detectron2(backbone: Backbone, out: Path, recipe: str = "coco") -> Path:
    """Write `out` and OUT.yaml, and return the latter."""
    import yaml

    net = _checked(backbone, "detectron2", out, recipe)
    config = yaml.safe_load(_template("detectron2", f"{RECIPES[recipe]}.yaml"))
    mean, std = _pixel_statistics(net)
    config["MODEL"].update(WEIGHTS=str(final_path(out).resolve()), PIXEL_MEAN=mean, PIXEL_STD=std)
    config["MODEL"]["RESNETS"].update(
        DEPTH=net.depth,
        NUM_GROUPS=net.groups,
        WIDTH_PER_GROUP=net.width_per_group,
        RES2_OUT_CHANNELS=net.channels[0],
    )
    state = {k: v for k, v in state_of(net).items() if not k.endswith("num_batches_tracked")}
    content = {
        "model": layouts.to_theirs(state, layouts.RESNET_DETECTRON2),
        "__author__": "selfsup",
        # Matched by suffix, so one file serves C4, where res5 is in the RoI head, and FPN.
        "matching_heuristics": True,
    }
    (write_array_pickle if out.suffix == ".pkl" else save_tensors)(content, out)
    text = yaml.safe_dump(config, sort_keys=False, default_flow_style=None)
    return _write_config(Path(f"{out}.yaml"), "detectron2", net, recipe, text)


def export_mmdet(backbone: Backbone, out: Path, recipe: str = "coco") -> Path:
    """Write `out` and OUT.py, and return the latter."""
    net = _checked(backbone, "mmdet", out, recipe)
    if net.groups == 1 and net.width_per_group != 64:
        raise refusal(net, "mmdet", "standard ResNets and ResNeXts")
    kind = 'type="ResNet"'
    if net.groups > 1:
        kind = f'type="ResNeXt", groups={net.groups}, base_width={net.width_per_group}'
    mean, std = _pixel_statistics(net)
    values: dict[str, Any] = {
        "checkpoint": ascii(str(final_path(out).resolve())),
        "backbone": f"dict({kind}, depth={net.depth})",
        "channels": list(net.channels),
        "mean": mean,
        "std": std,
    }
    lines = []
    for line in _template("mmdet", f"{RECIPES[recipe]}.py").splitlines():
        name = line.partition(" = ")[0]
        lines.append(f"{name} = {values[name]}" if name in values else line)
    save_tensors({"state_dict": state_of(net)}, out)
    text = re.sub(r"\A(#.*\n)+", "", "\n".join(lines) + "\n")
    return _write_config(Path(f"{out}.py"), "MMDetection 3", net, recipe, text)


def _checked(backbone: Backbone, format: str, out: Path, recipe: str) -> ResNet:
    if recipe not in RECIPES:
        raise SelfsupError(f"Unknown recipe '{recipe}'. {suggest(recipe, RECIPES)}")
    if not isinstance(backbone, ResNet) or backbone.stem != "standard":
        raise refusal(backbone, format, "standard ResNets and ResNeXts")
    require_three_channels(backbone, format)
    if recipe == "voc" and (backbone.depth < 50 or backbone.width_per_group != 64):
        raise SelfsupError(
            f"The C4 head of --recipe voc takes ResNet-50, 101 or 152, not {backbone.variant}. "
            "Use --recipe coco."
        )
    if out.suffix == ".safetensors":
        raise SelfsupError(f"{format} cannot read safetensors. Name the file {out.stem}.pth.")
    return backbone


def _template(framework: str, name: str) -> str:
    return (config_root() / "detection" / framework / name).read_text(encoding="utf-8")


def _pixel_statistics(net: ResNet) -> tuple[list[float], list[float]]:
    """Mean and std on the 0 to 255 scale."""
    mean, std = net.preprocessing.mean, net.preprocessing.std
    return [round(255 * value, 5) for value in mean], [round(255 * value, 5) for value in std]


def _write_config(path: Path, framework: str, net: ResNet, recipe: str, text: str) -> Path:
    title = f"# For {framework}: selfsup's {RECIPES[recipe]} recipe, set up for {net.variant}.\n"
    write_text(path, title + text)
    return path
