"""Any recipe of the catalogue, shrunk until a few of its steps take a moment."""

from pathlib import Path

import selfsup
from selfsup.api.config import load_config
from selfsup.registry import MODELS, argument_names
from selfsup.storage.recipes import recipes
from tests.detection_sets import coco_set
from tests.library_detectors import HYBRID
from tests.tiny import write_splits

CONVNET = dict(type="convnet", widths=[8, 16], strides=[2, 2])
PYRAMID = dict(type="convnet", widths=[8, 8, 16, 16])
VIT = dict(type="vit_tiny", dim=32, depth=1, heads=2, patch_size=4)
TRAINING = ("frozen_stages", "norm", "drop_path", "token_drop")
# Each goes to the models that take it.
SIZES = dict(
    hidden_dim=32, out_dim=16, prototypes=16, queue_size=16, decoder_dim=32, decoder_depth=1,
    predictor_dim=32, predictor_depth=1, teacher="random:convnet", channels=32, head_convs=1,
    mask_convs=1, hidden=16, proposals=(20, 10), sampled=8, max_detections=5,
)  # fmt: skip


def write_data(root):
    """A generated set for each kind of recipe, by the name of the kind's folder."""
    classes = write_splits(Path(root, "classes"), train=(8, 8, 8), val=(2, 2, 2))
    found = dict(pretrain=classes, linear=classes, detection=coco_set(Path(root, "boxes"), 8, 2))
    if any(path.parent.name == "segmentation" for path in recipes().values()):
        from tests.mask_sets import mask_set

        found["segmentation"] = mask_set(Path(root, "masks"))
    return found


def train_small(name, data, folder, options=None, **arguments):
    """`data` is what `write_data` gave. Only sizes change: views, loss and optimiser stay."""
    config, kind = load_config(name), recipes()[name].parent.name
    model, dense = config["model"], kind in ("detection", "segmentation")
    own = model.get("backbone") or {}
    backbone = VIT if own.get("type", "").startswith("vit") else PYRAMID if dense else CONVNET
    takes = argument_names(MODELS.lookup(model["type"])) or ()
    small = {f"model.{key}": value for key, value in SIZES.items() if key in takes}
    small["model.backbone"] = {**backbone, **{key: own[key] for key in TRAINING if key in own}}
    if model["type"] == "DETR":
        small["model.options"] = {**model["options"], **HYBRID}
    small |= {"report": False, "train_dataloader.total_batch": None}
    if "label_fraction" in config["data"]:
        small["data.label_fraction"] = 0.9
    for number, hook in enumerate((options or {}).get("custom_hooks", config["custom_hooks"])):
        if hook["type"] == "ValidateHook":
            small[f"custom_hooks.{number}.initial"] = False
    given = dict(data=data[kind], image_size=64 if dense else 16, batch_size=2 if dense else 4)
    if kind == "linear" or model.get("frozen"):
        given["weights"] = _start(Path(data[kind]).parent / f"{kind}.pth", backbone)
    if model["type"] == "SelfTrain":
        given |= dict(data=data[kind] / "train", val_data=data[kind])
    given |= dict(work_dir=folder, workers=0, val_interval=0) | arguments
    return selfsup.train(name, cfg_options=small | (options or {}), **given)


def _start(path, backbone):
    from selfsup.models.build import build_backbone
    from selfsup.storage.export import save_native

    if not path.exists():
        built = build_backbone(backbone)
        save_native(built.spec, built.state_dict(), built.preprocessing, path)
    return path
