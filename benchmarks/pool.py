"""What a pool adds to a detector or a segmenter that has few annotated images.

    python benchmarks/pool.py DATA bccd --minutes 10 --seeds 0 1 2 --out work_dirs/pool

For each seed, it trains one recipe for the same minutes with and without the rest of the training
split as a pool. The last weights are scored on the test split.
Runs that --out holds already are not repeated.
"""

import argparse
import statistics
from pathlib import Path

import selfsup
from selfsup.evaluation.outcomes import compare
from selfsup.evaluation.significance import against

# The recipe, the annotated share of the training split, and further options.
SETS = {
    "bccd": ("detect", 10 / 205, {"image_size": 320}),
    "fruits": ("detect", 100 / 1500, {"image_size": 192}),
    "nuclei": ("segment", 10 / 388, {}),
    "leaves": ("segment", 10 / 400, {}),
}


def scored(options: argparse.Namespace, seed: int, pooled: bool):
    recipe, share, more = SETS[options.name]
    data, recipe = str(options.data / options.name), options.recipe or recipe
    folder = options.out / f"{options.name}_{recipe}_{'pool' if pooled else 'alone'}_{seed}"
    if not folder.exists():
        selfsup.train(
            recipe,
            data=data,
            weights="timm:resnet18.a1_in1k",
            work_dir=folder,
            minutes=options.minutes,
            seed=seed,
            workers=0,
            cfg_options={"data.label_fraction": share, "data.split_seed": options.draw},
            **more,
            **({"pool": data, "teacher": options.teacher} if pooled else {}),
        )
    return selfsup.evaluate(folder, data=data, split=options.split)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds the sets")
    parser.add_argument("name", choices=SETS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--draw", type=int, default=0, help="the seed that picks the annotated images"
    )
    parser.add_argument("--recipe")
    parser.add_argument("--teacher")
    parser.add_argument("--split", default="test", help="val, for tuning")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/pool"))
    options = parser.parse_args()
    key, unit = ("mIoU", 1) if SETS[options.name][0] == "segment" else ("bbox_mAP", 100)
    runs = [[scored(options, seed, pooled) for pooled in (True, False)] for seed in options.seeds]
    for seed, (pool, alone) in zip(options.seeds, runs):
        gain = compare(pool.outcomes[key], alone.outcomes[key])
        print(
            f"{options.name}, seed {seed}: {unit * alone[key]:.2f} alone, {unit * pool[key]:.2f} "
            f"with the pool. 95% interval of the gain, over images: {unit * gain.low:.2f} to "
            f"{unit * gain.high:.2f}"
        )
    pools, alones = zip(*runs)
    gain, margin, verdict = against(pools, alones, key)
    pool, alone = (unit * statistics.fmean(run[key] for run in own) for own in (pools, alones))
    spread = f" ± {unit * margin:.2f} over seeds and images" if margin else ""
    print(
        f"Mean: {alone:.2f} alone, {pool:.2f} with the pool: {unit * gain:+.2f}{spread}, {verdict}"
    )


if __name__ == "__main__":
    main()
