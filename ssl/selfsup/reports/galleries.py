"""The parts of a report that show images: views, neighbours, the map and predictions."""

from __future__ import annotations

from collections import Counter

import numpy as np

from selfsup.reports.content import Embedding, RunContent, Sample
from selfsup.reports.markup import Markup, colour, picture, section, swatch, tag
from selfsup.tasks.results import Example

_COLOURED_CLASSES = 10
_MAP_CELLS = 13


def _thumbnail(sample: Sample, selector: str = "img", **attributes: str) -> Markup:
    text = sample.name if sample.label is None else f"{sample.label}: {sample.name}"
    return picture(sample.pixels, text, selector, **attributes)


def _strips(title: str, caption: str, strips: list[np.ndarray]) -> Markup | None:
    if not strips:
        return None
    width = f"--width:{strips[0].shape[1] * 3 // 4}px"
    pictures = [picture(strip, title) for strip in strips]
    return section(title, caption, tag("div.card.strips", pictures, style=width))


def views(run: RunContent) -> Markup | None:
    caption = (
        "Training images, each followed by its augmented views. The model learns to ignore what "
        "differs between views, so check that what matters in your images is still visible."
    )
    return _strips("Augmented views", caption, run.views)


def patches(run: RunContent) -> Markup | None:
    caption = (
        "Each image is followed by its patch features before and after training, with their three "
        "principal components as colours. Parts of the same kind should have the same colour."
    )
    return _strips("Patch features", caption, run.patches)


def _neighbour_rows(run: RunContent, embedding: Embedding) -> Markup:
    cells = []
    for query, found in zip(run.samples, embedding.neighbours):
        cells.append(tag("div.query", _thumbnail(query), tag("small", query.label or query.name)))
        for sample in (run.samples[index] for index in found):
            known = query.label is not None and sample.label is not None
            kind = ("div.same" if sample.label == query.label else "div.other") if known else "div"
            cells.append(tag(kind, _thumbnail(sample), tag("small", sample.label)))
    columns = f"--columns:{embedding.neighbours.shape[1] + 1}"
    grid = tag("div.neighbours", cells, style=columns)
    return tag("figure.card", tag("figcaption", embedding.title), grid)


def neighbours(run: RunContent) -> Markup | None:
    if not run.embeddings:
        return None
    caption = f"Each row shows an image and the most similar of {len(run.samples):,} sampled ones."
    if run.samples[0].label is not None:
        caption += " Green marks the same class, and red a different one."
    panels = [_neighbour_rows(run, embedding) for embedding in run.embeddings]
    return section("Nearest neighbours", caption, tag("div.pair", panels))


def _percentages(positions: np.ndarray) -> np.ndarray:
    span = np.ptp(positions, axis=0)
    centred = positions - positions.min(axis=0) - span / 2
    return 50 + 90 * centred / np.where(span > 0, span, 1)


def _dot_map(run: RunContent, places: np.ndarray, shades: dict[str | None, str]) -> Markup:
    dots = [
        tag(
            "circle",
            tag("title", f"{sample.label}: {sample.name}"),
            cx=f"{x:.1f}",
            cy=f"{y:.1f}",
            r=0.85,
            style=f"fill:{shades.get(sample.label, 'var(--faint)')}",
        )
        for sample, (x, y) in zip(run.samples, places)
    ]
    return tag("svg.map", dots, viewBox="0 0 100 100", role="img", aria_label="Map of features")


def _picture_map(run: RunContent, places: np.ndarray) -> Markup:
    """One image for each cell of a grid, so that none hides another."""
    size = 100 / _MAP_CELLS
    cells = {(x // size, y // size): sample for sample, (x, y) in zip(run.samples, places)}
    return tag(
        "div.map",
        [
            _thumbnail(sample, style=f"left:{x * size:.2f}%;top:{y * size:.2f}%;width:{size:.2f}%")
            for (x, y), sample in cells.items()
        ],
    )


def feature_map(run: RunContent) -> Markup | None:
    if not run.embeddings:
        return None
    mapped = run.samples[: len(run.embeddings[0].positions)]
    counts = Counter(sample.label for sample in mapped if sample.label is not None)
    common = sorted(label for label, _ in counts.most_common(_COLOURED_CLASSES))
    shades: dict[str | None, str] = {label: colour(n) for n, label in enumerate(common)}
    legend = [swatch(shade, label) for label, shade in shades.items()]
    if len(counts) > len(common):
        legend.append(swatch("var(--faint)", "other classes"))
    panels = []
    for embedding in run.embeddings:
        places = _percentages(embedding.positions)
        drawn = _dot_map(run, places, shades) if shades else _picture_map(run, places)
        panels.append(tag("figure.card", tag("figcaption", embedding.title), drawn))
    return section(
        "Map of the embeddings",
        f"{len(mapped):,} images, placed so that similar features lie close together. "
        "The distances between clusters mean little.",
        tag("div.legend", legend) if legend else None,
        tag("div.pair", panels),
    )


def _boxes(prediction: Example, shades: dict[str, str]) -> Markup:
    height, width = prediction.pixels.shape[:2]
    corners = (100 * prediction.boxes / [width, height, width, height]).clip(0, 100)
    rows = zip(corners, prediction.scores, prediction.labels)
    frames = [
        tag(
            "span.box.wrong" if number in prediction.wrong else "span.box",
            tag("small", f"{score:.2f}") if score >= 0 else None,
            title=f"{label} {score:.2f}" if score >= 0 else label,
            style=f"left:{x1:.1f}%;top:{y1:.1f}%;width:{x2 - x1:.1f}%;height:{y2 - y1:.1f}%;"
            f"--shade:{shades[label]}",
        )
        for number, ((x1, y1, x2, y2), score, label) in enumerate(rows)
    ]
    name = prediction.name
    frame = tag("div.frame", picture(prediction.pixels, name), frames)
    return tag("figure.card", frame, tag("small", name))


def predictions(run: RunContent) -> Markup | None:
    if not run.predictions:
        return None
    labels = sorted({label for prediction in run.predictions for label in prediction.labels})
    shades = {label: colour(index) for index, label in enumerate(labels)}
    small = all(each.pixels.shape[1] <= 200 for each in run.predictions)
    return section(
        "Predictions",
        "Validation images with their true boxes on the left, and the last checkpoint's most "
        "confident ones on the right. Missed and false boxes are dashed in red."
        if labels
        else "The last checkpoint's predictions for some images whose labels it did not learn.",
        tag("div.legend", [swatch(shade, label) for label, shade in shades.items()]),
        tag(
            "div.grid.tiles" if small else "div.grid",
            [_boxes(prediction, shades) for prediction in run.predictions],
        ),
    )


def pseudo_labels(run: RunContent) -> Markup | None:
    if not run.pseudo_labels:
        return None
    return section(
        "Pseudo-labels",
        "Images of the pool, with what the model learned from them in the last round.",
        tag("div.grid", [_boxes(example, {}) for example in run.pseudo_labels]),
    )
