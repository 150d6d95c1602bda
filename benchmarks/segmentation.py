"""Segmentation and patch features, from ImageNet's ResNet-18. Each step prints a Markdown table.

    python benchmarks/segmentation.py unet --data DIR/nuclei      against a U-Net, and in ONNX
    python benchmarks/segmentation.py patches --data DIR/nuclei   PatchKNN against segment_linear
    python benchmarks/segmentation.py gain --data DIR/nuclei      pretraining, then 10 masks
    python benchmarks/segmentation.py boxes --data DIR/bccd       pretraining, then 10% of the boxes

The last three pretrain once on the training images, unless --weights names the result. Finished
runs under --work-dir are not repeated.
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from rows import show_rows
from torch.nn import functional as F

from selfsup import bench, evaluate, probe, train
from selfsup.data.batches.base import Moment
from selfsup.data.batches.masks import SegmentationDataset
from selfsup.data.opening import images_to_learn, open_dataset
from selfsup.data.settings import DataSettings
from selfsup.deploy.onnx.export import export_onnx
from selfsup.evaluation.significance import against
from selfsup.ops.precision import quick_precision
from selfsup.storage.preprocessing import Preprocessing

IMAGENET = "timm:resnet18.a1_in1k"
CPU = torch.device("cpu")
QUIET = {"custom_hooks": [], "report": False}
# Views of 128 px show about a quarter of an image, so objects keep the size that they have later.
DENSE = {
    "model.targets": "view",
    "model.patch_weight": 1.0,
    "model.cosine_weight": 0.1,
    "train_dataloader.dataset.views.0.scale": (0.15, 0.35),
    "adapt.share": 1.0,
}


def unet(options):
    """Both get --minutes. With --iters, the U-Net gets the CPU time that those steps took."""
    clock = time.process_time if options.iters else time.perf_counter
    length = {"iters": options.iters, "val_interval": 0} if options.iters else {}
    rows = []
    for seed in range(options.seeds):
        began = clock()
        run = train(
            "segment",
            data=options.data,
            weights=IMAGENET,
            work_dir=options.work_dir / f"segment_{seed}",
            seed=seed,
            workers=0,
            **(length or {"minutes": options.minutes}),
        )
        seconds = clock() - began
        ours = {"seed": seed, "seconds": round(seconds), "steps": run.history[-1]["iter"]}
        score = evaluate(run.work_dir, options.data, split=options.split)["mIoU"]
        rows.append({"model": "segment", **ours, "mIoU": score})
        for precision in ("fp32", "int8") if seed == 0 else ():
            file = export_onnx(
                run.work_dir,
                run.work_dir / f"{precision}.onnx",
                precision=precision,
                **({"calibration": options.data} if precision == "int8" else {}),
            )
            (row,) = bench(file, data=options.data, split=options.split, threads=1, warmup=2)
            name = f"in ONNX Runtime, {precision}: {row['runtime_p50_ms']:.0f} ms"
            rows.append({"model": name, **ours, "mIoU": row["mIoU"]})
        budget = seconds if options.iters else 60 * options.minutes
        model, steps = train_unet(options.data, budget, clock, seed, quick_precision(CPU))
        theirs = {"seed": seed, "seconds": round(budget), "steps": steps}
        score = score_unet(model, options.data, options.split)
        rows.append({"model": "U-Net", **theirs, "mIoU": score})
    return rows


def train_unet(data, seconds, clock, seed, precision):
    """With our crops, losses, schedule and precision, and all of its time for steps."""
    import segmentation_models_pytorch as smp

    torch.manual_seed(seed)
    # Whole crops for the last three tenths of the time, which is a tenth of the steps.
    crops = SegmentationDataset(data=DataSettings(data, image_size=512), small_crops=0.7)
    encoder = IMAGENET.replace("timm:", "tu-")
    model = smp.Unet(encoder, encoder_weights=True, classes=len(crops.images.classes))
    model.to(device := precision.device_type, memory_format=torch.channels_last)
    dice, rates = smp.losses.DiceLoss("multiclass", ignore_index=-1), (1e-3, 4e-3, 4e-3)
    parts = model.encoder, model.decoder, model.segmentation_head
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in parts], fused=True)
    generator, steps, began = np.random.default_rng(seed), 0, clock()
    while (done := (clock() - began) / seconds) < 1:
        factor = min(done / 0.05, (1 + math.cos(math.pi * (done - 0.05) / 0.95)) / 2)
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate * factor
        batch = crops.batch(generator.choice(len(crops), 8), Moment(seed, steps, steps, done))
        with precision.autocast():
            logits = model(Preprocessing().normalize(batch["inputs"]).to(device)).float()
        labels = batch["labels"].to(device).long()
        optimizer.zero_grad()
        loss = F.cross_entropy(logits, labels, ignore_index=-1) + dice(logits.contiguous(), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        steps += 1
    return model.eval(), steps


@torch.no_grad()
def score_unet(model, data, split):
    truth = open_dataset(data, DataSettings(), "masks").splits[split]
    count = len(truth.classes)
    table = np.zeros((count, count))
    for index in range(len(truth)):
        mask, picture = truth.masks.mask(index), truth.load(index).transpose(2, 0, 1)
        images = torch.from_numpy(Preprocessing().normalize(picture[None]))
        height, width = mask.shape
        logits = model(F.pad(images, (0, -width % 32, 0, -height % 32), "reflect"))
        found = logits[0, :, :height, :width].argmax(0).numpy()
        np.add.at(table, (mask[mask >= 0], found[mask >= 0]), 1)
    return 100 * float(np.mean(table.diagonal() / (table.sum(0) + table.sum(1) - table.diagonal())))


def adapted(options):
    """Dense distillation from DINOv2-small on the training images, without their labels."""
    if options.weights:
        return options.weights
    run = train(
        "distill",
        data=options.data,
        weights=IMAGENET,
        work_dir=options.work_dir / f"pretrained_{Path(options.data).name}",
        views="microscopy",
        image_size=128,
        batch_size=16,
        iters=options.pretrain_iters,
        workers=0,
        resume=True,
        cfg_options=QUIET | DENSE,
    )
    return str(run.work_dir)


def scores_of(options, recipe, name, weights, seed, fraction, **more):
    folder = options.work_dir / f"{recipe}_{name}_{fraction:.3f}_{seed}"
    more |= {"iters": options.iters, "seed": seed, "workers": 0, "resume": True}
    keys = QUIET | {"data.label_fraction": fraction}
    train(recipe, data=options.data, weights=weights, work_dir=folder, cfg_options=keys, **more)
    return evaluate(folder, options.data, split=options.split)


def patches(options):
    starts = {"random": "random:resnet18", "ImageNet": IMAGENET, "adapted": adapted(options)}
    rows = []
    for name, weights in starts.items():
        began = time.process_time()
        score = probe(weights, options.data, evaluators=["PatchKNN"], workers=0)["patch_knn_mIoU"]
        row = {"weights": name, "CPU seconds": time.process_time() - began, "PatchKNN": score}
        linear = scores_of(options, "segment_linear", name, weights, 0, 1.0)
        rows.append(row | {"segment_linear": linear["mIoU"]})
    return rows


def compared(options, recipe, key, fraction, **more):
    before, after = (
        [scores_of(options, recipe, *start, n, fraction, **more) for n in range(options.seeds)]
        for start in (("ImageNet", IMAGENET), ("adapted", adapted(options)))
    )
    row = {"recipe": recipe}
    for name, runs in (("ImageNet", before), ("adapted", after)):
        values = [run[key] for run in runs]
        row |= {
            name: statistics.fmean(values),
            f"{name} seeds": json.dumps(np.round(values, 3).tolist()),
        }
    return row | dict(zip(("difference", "95% margin", "verdict"), against(after, before, key)))


def gain(options):
    fraction = 10 / len(images_to_learn(DataSettings(options.data), "masks")[0])
    return [compared(options, recipe, "mIoU", fraction) for recipe in options.recipes]


def boxes(options):
    return [compared(options, "fcos", "bbox_mAP", 0.1, image_size=320)]


def main():
    steps = {step.__name__: step for step in (unet, patches, gain, boxes)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("step", choices=steps)
    add("--data", required=True)
    add("--work-dir", type=Path, default=Path("work_dirs/segmentation_benchmark"))
    add("--json", help="also write the rows here")
    add("--split", default="test")
    add("--seeds", type=int, default=3)
    add("--minutes", type=float, default=10, help="unet: for each model")
    add("--iters", type=int, help="steps of each run that learns from labels")
    add("--weights", help="an adapted backbone, instead of pretraining one")
    add("--pretrain-iters", type=int, default=300)
    add("--recipes", nargs="+", default=["segment_linear", "segment"], help="gain: which to train")
    options = parser.parse_args()
    show_rows(steps[options.step](options), options.json)


if __name__ == "__main__":
    main()
