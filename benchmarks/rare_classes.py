"""Rare classes and unfamiliar images, with 100 random labels. See docs/benchmarks.md.

python benchmarks/rare_classes.py DATA OUT rare equal unfamiliar --release RELEASE/ssl

DATA holds eurosat/, leaves/, bccd/ and photos/. RELEASE is a checkout of 4495d5f, whose own code
fits its probe: on the nine tenths of the labels that it does not hold out. Both probes get the same
features, which are computed once and kept in OUT. Labels are drawn from training images only.
"""

from __future__ import annotations

import argparse
import csv
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score

import selfsup
from selfsup.evaluation.linear import LinearProbe, unseen_scores
from selfsup.evaluation.outcomes import with_intervals
from selfsup.models.fuse import for_inference
from selfsup.storage.preprocessing import Preprocessing
from selfsup.tasks.classification.decisions import Decider, recall_curves
from selfsup.tasks.classification.novelty import Novelty, fit_reference, traits
from selfsup.tasks.description import Description

START, SIZE, LABELS, DRAWS = "timm:resnet18.a1_in1k", 64, 100, 5
LESION = 2  # in the masks of leaves/

# What `probe --save` does in the release.
RELEASED = """
import sys, torch
from selfsup.data.holdout import draw
from selfsup.tasks.classification.heads import fit_head

heads = []
for features, labels, classes in torch.load(sys.argv[1]):
    kept = ~torch.from_numpy(draw(labels.numpy(), None, 0.1, 0))
    heads.append(tuple(fit_head(features[kept], labels[kept], classes))[:2])
torch.save(heads, sys.argv[1])
"""

Labelled = Iterator[tuple[Image.Image, int]]


def eurosat(root: Path, part: str) -> Labelled:
    classes = sorted(path.name for path in (root / "test").iterdir())
    if part == "test":
        pairs = [(path, path.parent.name) for path in sorted(root.glob("test/*/*.jpg"))]
    else:
        with (root / "pool_labels.csv").open() as file:
            pairs = [(root / row["file"], row["label"]) for row in csv.DictReader(file)][1::4]
    return ((Image.open(path), classes.index(name)) for path, name in pairs)


def leaves(root: Path, part: str) -> Labelled:
    """Tiles, of which those with any pixel of a lesion are class 1."""
    paths = sorted((root / part / "images").iterdir())
    for path in paths if part == "test" else paths[1::6]:
        image, mask = Image.open(path), Image.open(root / part / "masks" / f"{path.stem}.png")
        for top in range(0, image.height, SIZE):
            for left in range(0, image.width, SIZE):
                box = (left, top, left + SIZE, top + SIZE)
                yield image.crop(box), int(LESION in np.asarray(mask.crop(box)))


def unlabelled(root: Path, part: str) -> Labelled:
    return ((Image.open(path), 0) for path in sorted(root.rglob("*.jpg"))[-200:])


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        options.out.mkdir(parents=True, exist_ok=True)

    def part(self, name: str, part: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The features, the labels and the colour traits."""
        file = self.options.out / f"{name}-{part}.pt"
        if not file.exists():
            read = {"eurosat": eurosat, "leaves": leaves}.get(name, unlabelled)
            torch.save(embedded(read(self.options.data / name, part)), file)
        return torch.load(file)

    def released(self, problems: list[tuple[torch.Tensor, torch.Tensor, int]]) -> list:
        file = self.options.out / "released.pt"
        torch.save(problems, file)
        environment = {**os.environ, "PYTHONPATH": str(self.options.release)}
        subprocess.run([sys.executable, "-c", RELEASED, file], env=environment, check=True)
        return torch.load(file)

    def compare(self, title: str, name: str, groupings: list[torch.Tensor]) -> None:
        """Each grouping maps the set's classes to those of one problem."""
        (features, labels, _), (queries, truth, _) = (self.part(name, p) for p in ("train", "test"))
        problems, truths = [], []
        for number, grouping in enumerate(groupings):
            for draw in range(DRAWS):
                rows = np.random.default_rng([number, draw]).permutation(len(labels))[:LABELS]
                problems.append((features[rows], grouping[labels[rows]], len(grouping.unique())))
                truths.append(grouping[truth])
        found = [
            measured(problem, queries, wanted, queries @ weight.T + bias)
            for problem, wanted, (weight, bias) in zip(problems, truths, self.released(problems))
        ]
        means = (f"{key} {100 * np.mean([each[key] for each in found]):.1f}" for key in found[0])
        print(f"{title}, {len(found)} draws: {'  '.join(means)}")


@torch.no_grad()
def embedded(pairs: Iterable[tuple[Image.Image, int]]) -> tuple[torch.Tensor, ...]:
    backbone, pixels, labels = for_inference(selfsup.load_backbone(START)), [], []
    for image, label in pairs:
        pixels.append(np.asarray(image.convert("RGB").resize((SIZE, SIZE), Image.BILINEAR)))
        labels.append(label)
    images = backbone.preprocessing.normalize(torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2))
    features = torch.cat([backbone(batch) for batch in images.split(100)])
    return features, torch.tensor(labels), traits(features, images)[1]


def measured(problem: tuple, queries: torch.Tensor, truth: torch.Tensor, released: torch.Tensor):
    head, found = LinearProbe().fit(*problem), {}
    for name, logits in (("release", released), ("now", head(queries))):
        said = logits.argmax(1)
        found[f"{name}_balanced"] = balanced_accuracy_score(truth, said)
        if problem[2] == 2:
            found[f"{name}_missed"] = 1 - recall_score(truth, said)
            found[f"{name}_alarms"] = 1 - recall_score(truth, said, pos_label=0)
    reported = with_intervals(unseen_scores("cv", head.unseen, ()))
    key = "cv_balanced" if "cv_balanced" in reported else "cv_top1"
    found["reported"] = reported[key] / 100
    found["covered"] = (
        reported[f"{key}_low"] <= 100 * found["now_balanced"] <= reported[f"{key}_high"]
    )
    if problem[2] == 2:
        curves = recall_curves(head.unseen.logits.softmax(1).numpy(), problem[1].numpy(), "ab")
        model = Description(
            "classifier", Preprocessing(), ("a", "b"), decoding={"recall_curves": curves}
        )
        said = Decider(model, {"b": 0.9}).given(head(queries).softmax(1).numpy())[:, 1]
        found["recall_at_0.9"] = said[truth == 1].mean()
        found["alarms_at_0.9"] = said[truth == 0].mean()
    return found


def rare(study: Study) -> None:
    study.compare("Each EuroSAT class against the rest", "eurosat", list(torch.eye(10).long()))
    study.compare("Tiles of leaves with a lesion", "leaves", [torch.arange(2)])


def equal(study: Study) -> None:
    study.compare("EuroSAT's ten classes", "eurosat", [torch.arange(10)] * 2)


def novelty(known: tuple, rows: torch.Tensor, *asked: tuple) -> list[torch.Tensor]:
    """Each part's distances from these rows of `known`."""
    unit = torch.nn.functional.normalize
    reference = Novelty(fit_reference(unit(known[0][rows]), known[2][rows]))
    return [reference.distances(unit(features), colours) for features, _, colours in asked]


def told_apart(usual: torch.Tensor, other: torch.Tensor) -> np.ndarray:
    area = roc_auc_score([0] * len(usual) + [1] * len(other), torch.cat([usual, other]))
    return 100 * np.array([area, (other > 1).double().mean()])


def unfamiliar(study: Study) -> None:
    """AUROC and the share that is flagged, after 1,000 training images."""
    names = ("eurosat", "leaves", "bccd", "photos")
    tests = {name: study.part(name, "test") for name in names}
    for name in names[:2]:
        known = study.part(name, "train")
        rows = torch.from_numpy(np.random.default_rng(0).permutation(len(known[0]))[:1000])
        found = dict(zip(tests, novelty(known, rows, *tests.values())))
        usual = found.pop(name)
        print(f"Trained on {name}: {100 * (usual > 1).double().mean():.1f}% of its own flagged")
        for other, distances in found.items():
            print(
                "  {}: AUROC {:.1f}, {:.1f}% flagged".format(other, *told_apart(usual, distances))
            )
    known, truth, each = study.part("eurosat", "train"), tests["eurosat"][1], []
    for label in range(10):
        rows = (known[1] != label).nonzero()[:, 0]
        rows = rows[np.random.default_rng(label).permutation(len(rows))[:1000]]
        (distances,) = novelty(known, rows, tests["eurosat"])
        each.append(told_apart(distances[truth != label], distances[truth == label]))
    print("One EuroSAT class left out: AUROC {:.1f}, {:.1f}% flagged".format(*np.mean(each, 0)))
    print("  AUROC of each:", *(f"{area:.0f}" for area, _ in each))


def main() -> None:
    rows = {row.__name__: row for row in (rare, equal, unfamiliar)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", nargs="+", choices=rows)
    parser.add_argument("--release", type=Path, help="the folder that holds its selfsup package")
    options = parser.parse_args()
    if options.release is None and options.rows != ["unfamiliar"]:
        parser.error("rare and equal need --release")
    for name in options.rows:
        rows[name](Study(options))


if __name__ == "__main__":
    main()
