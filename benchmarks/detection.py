"""Detection, end to end. Each step prints a Markdown table.

    python benchmarks/detection.py bccd --data DIR/bccd       FCOS from ImageNet weights
    python benchmarks/detection.py mosaics --data DIR/bccd    sliced against plain; after `bccd`
    python benchmarks/detection.py masks                      Mask R-CNN on generated polygons
    python benchmarks/detection.py transfer --data DIR/bccd   random, our pretraining, ImageNet
    python benchmarks/detection.py bands --data DIR/trees     with and without near infrared

Runs, plots and drawn pictures are left under --work-dir. Interrupted runs resume.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from rows import show_rows

from selfsup.api.evaluate import evaluate
from selfsup.api.export import export
from selfsup.api.predict import predict
from selfsup.api.train import train
from selfsup.api.transfer import transfer
from selfsup.data.images import FileSet
from selfsup.data.opening import open_dataset
from selfsup.data.settings import DataSettings
from selfsup.storage.run_folder import read_summary, resolve_checkpoint
from selfsup.tasks.detection.slicing import Slicing

IMAGENET = "timm:resnet18.a1_in1k"
BCCD_SIZE = 320
AP_KEYS = {"AP": "bbox_mAP", "AP50": "bbox_mAP_50", "AP75": "bbox_mAP_75"}
# Every box is 16 px wide, so two fine levels are enough.
TREES = {
    "model.strides": (8, 16),
    "model.channels": 32,
    "train_dataloader.dataset.scales": (1.0, 1.0),
    "train_dataloader.dataset.vertical_flip": 0.5,
}
SHAPES = {"triangle": [1.0] * 3, "disc": [1.0] * 24, "star": [1.0, 0.45] * 5}


def box_scores(scores):
    return {title: scores[key] for title, key in AP_KEYS.items()}


def run_seconds(run):
    return round(sum(read_summary(run.work_dir)["seconds"].values()))


def write_coco(file, images, annotations, classes):
    categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    file.write_text(json.dumps(content))


def bccd(options):
    """A row for each seed and split, and then the means."""
    rows = []
    for seed in range(options.seeds):
        run = train(
            "fcos",
            data=options.data,
            weights=IMAGENET,
            backbone="resnet18",
            image_size=BCCD_SIZE,
            work_dir=options.work_dir / (f"bccd_{seed}" if seed else "bccd"),
            iters=options.iters,
            amp=options.amp,
            seed=seed,
            resume=True,
        )
        for split in ("val", "test"):
            scores = evaluate(run.work_dir, options.data, split=split)
            scores.plot(run.work_dir / f"scores_{split}")
            classes = scores.per_class["bbox"].items()
            each = box_scores(scores) | {f"{name} AP50": c.scores["AP_50"] for name, c in classes}
            rows.append({"Split": split, "Seed": seed, **each, "Run (s)": run_seconds(run)})
        predict(run.work_dir, options.data, run.work_dir / "predictions", split="test")
    for own in (rows[0::2], rows[1::2]):
        means = {key: statistics.fmean(row[key] for row in own) for key in list(own[0])[2:]}
        rows.append({"Split": own[0]["Split"], "Seed": "mean", **means})
    return rows


def write_mosaics(source, folder, side, most):
    """Images of one size, side by side in grids of `side` by `side`."""
    folder.mkdir(parents=True, exist_ok=True)
    width, height = source.images[0].size
    images, annotations = [], []
    for number in range(min(len(source) // side**2, most)):
        mosaic = Image.new("RGB", (side * width, side * height))
        for place in range(side**2):
            tile = source.images[number * side**2 + place]
            left, top = place % side * width, place // side * height
            mosaic.paste(Image.open(tile.path), (left, top))
            for (x1, y1, x2, y2), label in zip(tile.boxes.tolist(), tile.labels.tolist()):
                box = [x1 + left, y1 + top, x2 - x1, y2 - y1]
                annotations.append({"image_id": number, "category_id": label, "bbox": box})
        mosaic.save(folder / f"{number}.jpg", quality=95)
        images.append({"id": number, "file_name": f"{number}.jpg"})
    write_coco(folder / "mosaics.json", images, annotations, source.classes)
    return len(images)


def mosaics(options):
    weights, folder = options.weights or options.work_dir / "bccd", options.work_dir / "mosaics"
    weights = resolve_checkpoint(weights) if Path(weights).is_dir() else weights
    source = open_dataset(options.data, DataSettings(), "boxes").splits[options.split].boxes
    count = write_mosaics(source, folder / "set", side=4, most=options.mosaics)
    size = max(source.images[0].size)
    ways = {
        "plain": {},
        f"plain, --image-size {4 * BCCD_SIZE}": {"image_size": 4 * BCCD_SIZE},
        "sliced, NMS by IoS": {"slicing": Slicing(size)},
        "sliced, NMS by IoS, full image too": {"slicing": Slicing(size, full_image=True)},
        "sliced, NMS by IoU": {"slicing": Slicing(size, metric="iou")},
        "sliced, concatenated": {"slicing": Slicing(size, merge="concat")},
    }
    # A mosaic has about 180 red cells, and detectors and COCO's rules stop at 100 detections.
    metric = {"type": "CocoMAP", "max_detections": 1000}
    rows = []
    for name, way in ways.items():
        began = time.perf_counter()
        scores = evaluate(weights, folder / "set", metrics=metric, max_detections=1000, **way)
        seconds = round((time.perf_counter() - began) / count, 2)
        rows.append({"Inference": name, **box_scores(scores), "Seconds a mosaic": str(seconds)})
    predict(weights, folder / "set/0.jpg", folder / "plain")
    predict(weights, folder / "set/0.jpg", folder / "sliced", slicing=Slicing(size))
    return rows


def write_shapes(folder, count, seed, side=128):
    """Shapes of any colour and rotation on a mottled ground, so that only the outline tells."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    images, annotations = [], []
    for number in range(count):
        ground = generator.integers(0, 110, (8, 8, 3), np.uint8)
        picture, placed = Image.fromarray(ground).resize((side, side)), []
        for _ in range(5):
            radius, label = generator.uniform(14, 30), int(generator.integers(len(SHAPES)))
            centre = generator.uniform(radius, side - radius, 2)
            if any(np.linalg.norm(centre - other) < radius + reach for other, reach in placed):
                continue
            placed.append((centre, radius))
            radii = radius * np.array(list(SHAPES.values())[label])
            angles = 2 * np.pi * (generator.random() + np.arange(len(radii)) / len(radii))
            points = centre + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
            colour = tuple(generator.integers(110, 256, 3).tolist())
            ImageDraw.Draw(picture).polygon(points.ravel().tolist(), fill=colour)
            outline = [points.ravel().tolist()]
            annotations.append({"image_id": number, "category_id": label, "segmentation": outline})
        picture.save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
    write_coco(folder / "shapes.json", images, annotations, SHAPES)


def masks(options):
    folder, iters = options.work_dir / "masks", options.iters or 800
    write_shapes(folder / "set/train", 400, seed=0)
    write_shapes(folder / "set/val", 40, seed=1)
    run = train(
        "mask_rcnn",
        data=folder / "set",
        backbone="convnet",
        image_size=128,
        work_dir=folder / "run",
        iters=iters,
        val_interval=max(1, iters // 4),
        amp=options.amp,
        resume=True,
        cfg_options={"model.sampled": 32, "model.proposals": (200, 100)},
    )
    predict(run.work_dir, folder / "set", folder / "drawn", split="val")
    keys = {"Box AP": "bbox_mAP", "Box AP50": "bbox_mAP_50"}
    keys |= {"Mask AP": "segm_mAP", "Mask AP50": "segm_mAP_50"}
    return [
        {"Steps": line["iter"], "Seconds": round(line["time"])}
        | {title: line[f"val/{key}"] for title, key in keys.items()}
        for line in run.history
        if "val/segm_mAP" in line
    ]


def compare(options):
    """Pretraining sees only the training images, without their boxes."""
    ours = options.weights or train(
        "simclr",
        data=options.data,
        backbone="resnet18",
        image_size=64,
        batch_size=32,
        epochs=options.pretrain_epochs,
        work_dir=options.work_dir / "simclr",
        amp=options.amp,
        resume=True,
        cfg_options={
            "custom_hooks": [{"type": "ValidateHook", "evaluators": ["BoxKNN"], "interval": 0}]
        },
    )
    result = transfer(
        [str(ours), IMAGENET],
        options.data,
        work_dir=options.work_dir / "transfer",
        seeds=options.seeds,
        fractions=options.fractions,
        split=options.split,
        image_size=BCCD_SIZE,
        iters=options.iters,
        amp=options.amp,
    )
    return [
        {
            "Start": "our pretraining" if row.name == str(ours) else row.name,
            "Labels": f"{row.fraction:.0%}",
            "AP": f"{row.mean:.3f}" + ("" if row.std is None else f" ± {row.std:.3f}"),
            "AP50": statistics.fmean(scores["bbox_mAP_50"] for scores in row.runs),
            "Against random": ("" if row.difference is None else f"{row.difference:+.3f}")
            + ("" if row.margin is None else f" ± {row.margin:.3f}"),
            "Verdict": row.verdict or "",
        }
        for row in result.rows
    ]


def bands(options):
    """For each choice of bands: pretrain once, fine-tune with each seed, and export."""
    rows = []
    for name, channels in (("RGB", [0, 1, 2]), ("RGB and near infrared", [0, 1, 2, 3])):
        folder = options.work_dir / f"bands_{len(channels)}"
        shared = dict(workers=0, resume=True)
        keys = {"data.channels": channels, "report": False}
        start = train(
            "simclr",
            data=FileSet(open_dataset(options.data, DataSettings()).splits["train"].paths()),
            backbone="convnet",
            views="overhead",
            image_size=32,
            batch_size=64,
            epochs=5,
            work_dir=folder / "simclr",
            cfg_options=keys | {"data.tile": 32},
            **shared,
        )
        in_torch, in_onnx = [], []
        for seed in range(options.seeds):
            run = train(
                "fcos",
                data=options.data,
                weights=start,
                image_size=256,
                iters=options.iters or 400,
                val_interval=0,
                seed=seed,
                work_dir=folder / f"fcos_{seed}",
                cfg_options=keys | TREES,
                **shared,
            )
            exported = export(run, folder / f"fcos_{seed}.onnx")
            for found, weights in ((in_torch, run), (in_onnx, exported)):
                found.append(evaluate(weights, options.data, split=options.split))
        gaps = [abs(a[key] - b[key]) for a, b in zip(in_torch, in_onnx) for key in AP_KEYS.values()]
        rows.append(
            {"Bands": name}
            | {title: spread([each[key] for each in in_torch]) for title, key in AP_KEYS.items()}
            | {"AP50 by seed": ", ".join(f"{each['bbox_mAP_50']:.3f}" for each in in_torch)}
            | {"Largest gap to ONNX Runtime": f"{max(gaps):.5f}"}
        )
    return rows


def spread(values):
    deviation = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.3f}{deviation}"


def main():
    steps = dict(bccd=bccd, mosaics=mosaics, masks=masks, transfer=compare, bands=bands)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("step", choices=steps)
    add("--data", help="the BCCD folder, or for bands the four-band tree set")
    add("--work-dir", type=Path, default=Path("work_dirs/detection_benchmark"))
    add("--json", help="also write the rows here")
    add("--iters", type=int, help="steps of each detector, instead of the default schedule")
    add("--amp", action="store_const", const=True, help="mixed precision")
    add("--weights", help="mosaics: the detector; transfer: a backbone, instead of pretraining one")
    add("--split", default="test", help="mosaics, transfer, bands: the split to score")
    add("--mosaics", type=int, default=4, help="at most this many")
    add("--seeds", type=int, default=3)
    add("--fractions", type=float, nargs="+", default=[1.0])
    add("--pretrain-epochs", type=int, default=60)
    options = parser.parse_args()
    if options.data is None and options.step != "masks":
        parser.error(f"{options.step} needs --data")
    show_rows(steps[options.step](options), options.json)


if __name__ == "__main__":
    main()
