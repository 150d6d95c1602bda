"""lightly's ten minutes on CIFAR-10, over the time that `simclr_cpu` needs to reach its kNN.

    python benchmarks/time_to_accuracy.py DIR/cifar10 [--seeds 3] [--json FILE]

lightly gets the same backbone, head sizes, views, batch, optimiser, schedule and precision, and
the faster of two loader settings. Both backbones are scored by the same kNN, as a mean over seeds.
Our side trains whole schedules of rising length, and the first whose mean is as high counts.
Neither side's time includes its start or its scoring. `--only selfsup` runs the recipe as it is.
"""

import argparse
import itertools
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import selfsup
from selfsup.api.config import load_config
from selfsup.data.views.maker import ViewMaker
from selfsup.engine.amp import uses_amp
from selfsup.engine.optimization import rate_factor
from selfsup.models.build import build_backbone
from selfsup.storage.atomic import write_json
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.run_folder import read_summary

RECIPE = "simclr_cpu"
LENGTHS = (3, 4, 5, 6, 7, 8, 10, 12, 14, 18, 24)  # epochs


def with_selfsup(data, epochs, seed):
    with tempfile.TemporaryDirectory() as folder:
        options = {"report": False, "custom_hooks.0.initial": False}
        options["data.watch_test"] = True  # the peer has all of train/ too
        given = dict(epochs=epochs, seed=seed, device="cpu", val_interval=0, cfg_options=options)
        run = selfsup.train(RECIPE, data=data, work_dir=folder, **given)
        spent = read_summary(run.work_dir)["seconds"]
    seconds = spent["data"] + spent["training"] + spent["checkpoints"]
    return seconds, run.history[-1]["epoch"], run.scores["knn_top1"]


def train_lightly(data, seconds, workers, seed):
    """The backbone, and the epochs it saw. The schedule follows the clock, so it uses all of it."""
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from stages.views import lightly_transform

    recipe = load_config(RECIPE)
    model, batch_size = recipe["model"], recipe["train_dataloader"]["batch_size"]
    view = ViewMaker(recipe["train_dataloader"]["dataset"]["views"], 32).views[0]
    images = LightlyDataset(str(data / "train"), lightly_transform(view))
    torch.manual_seed(seed)
    backbone = build_backbone(model["backbone"])
    backbone.preprocessing = Preprocessing(image_size=32, crop_ratio=1.0)
    head = SimCLRProjectionHead(backbone.out_features, model["hidden_dim"], 128)
    network = torch.nn.Sequential(backbone, head).to(memory_format=torch.channels_last)
    criterion = NTXentLoss(temperature=model["temperature"])
    settings = recipe["optim_wrapper"]["optimizer"]
    rate = settings["lr"] * rate_factor(recipe["auto_scale_lr"], batch_size)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=settings["weight_decay"])
    amp = uses_amp(recipe["amp"]["enable"], torch.device("cpu"))
    warmup = recipe["param_scheduler"][0]["warmup"]
    loader = torch.utils.data.DataLoader(
        images, batch_size, shuffle=True, drop_last=True, num_workers=workers
    )
    began, seen = time.perf_counter(), 0
    for views, _, _ in itertools.chain.from_iterable(itertools.repeat(loader)):
        done = (time.perf_counter() - began) / seconds
        if done >= 1:
            break
        cosine = (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2
        optimizer.param_groups[0]["lr"] = rate * (done / warmup if done < warmup else cosine)
        with torch.autocast("cpu", enabled=amp):
            embeddings = [network(each) for each in views]
        criterion(*(each.float() for each in embeddings)).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += batch_size
    return backbone.eval(), seen / len(images)


def with_lightly(data, seconds, seed):
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or it asks its maker's server
    cores = torch.get_num_threads()

    def trial(setting):
        torch.set_num_threads(setting[1])
        return train_lightly(data, min(8, seconds), setting[0], seed)[1]

    workers, threads = max([(0, cores), (cores, max(1, cores // 2))], key=trial)
    torch.set_num_threads(threads)
    backbone, epochs = train_lightly(data, seconds, workers, seed)
    torch.set_num_threads(cores)
    return seconds, epochs, selfsup.probe(backbone, data, evaluators=["KNN"])["knn_top1"]


def over_seeds(side, data, length, seeds):
    seconds, epochs, scores = zip(*(side(data, length, seed) for seed in range(seeds)))
    print(f"{side.__name__}({length}): kNN {scores} after {seconds} s", flush=True)
    means = map(statistics.mean, (seconds, epochs, scores))
    row = dict(zip(("seconds", "epochs", "knn_top1"), means))
    return {**row, "knn_top1_min": min(scores), "knn_top1_max": max(scores)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a folder with train/ and test/ class folders")
    parser.add_argument("--only", choices=("selfsup", "lightly"))
    parser.add_argument("--seconds", type=float, default=600, help="lightly's training time")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    rows, figures = {}, {"seeds": options.seeds}
    if options.only != "selfsup":
        rows["lightly"] = over_seeds(with_lightly, options.data, options.seconds, options.seeds)
    for epochs in {"selfsup": [None], "lightly": [], None: LENGTHS}[options.only]:
        ours = rows["selfsup"] = over_seeds(with_selfsup, options.data, epochs, options.seeds)
        if options.only is None:
            reached = ours["knn_top1"] >= rows["lightly"]["knn_top1"]
            figures["time_to_accuracy"] = options.seconds / ours["seconds"] if reached else None
            if reached:
                break
    print("\n| | Seconds of training | Epochs | kNN (range) |\n|---|---|---|---|")
    for name, row in rows.items():
        cells = "{seconds:.0f} | {epochs:.1f} | {knn_top1:.1f}".format(**row)
        print(f"| {name} | {cells} ({row['knn_top1_min']:.1f} to {row['knn_top1_max']:.1f}) |")
        figures |= {f"{name}_{key}": value for key, value in row.items()}
    if options.only is None:
        ratio = figures["time_to_accuracy"]
        print(f"\ntime_to_accuracy: {f'{ratio:.2f}' if ratio else 'not reached'} (target: 3)")
    if options.json:
        write_json(options.json, figures)


if __name__ == "__main__":
    main()
