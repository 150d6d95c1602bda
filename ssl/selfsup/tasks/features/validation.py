"""One forward pass over the held-out images and the bank, feeding all feature evaluators."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfsup.data.batches.evaluation import EvaluationSet
from selfsup.data.identity import among, image_keys
from selfsup.data.images import Chain, ImageSet
from selfsup.data.opening import open_splits, resolve_settings
from selfsup.data.settings import DataSettings
from selfsup.data.splits import Splits
from selfsup.data.views.pairs import ViewPairs
from selfsup.errors import SelfsupError
from selfsup.evaluation.arrays import sample_rows
from selfsup.evaluation.base import Evaluator, Features, Teacher
from selfsup.evaluation.knn import NeighbourEvaluator
from selfsup.evaluation.outcomes import Measured
from selfsup.models.fuse import for_inference
from selfsup.models.model import Model
from selfsup.ops import ranks
from selfsup.ops.device import device_of, inference_batch
from selfsup.ops.distributed import rank
from selfsup.storage.pixel_format import RGB
from selfsup.storage.preprocessing import Preprocessing
from selfsup.storage.seen import Seen, as_keys
from selfsup.tasks.collect import join, own_rows
from selfsup.tasks.passes import Pass
from selfsup.weights.load import load_backbone

Encoder = Callable[[Tensor], Tensor]

_HALF_PRECISION_FROM = 2**28  # values in the bank: 1 GB as float32
_HALF_MAX = torch.finfo(torch.float16).max
_FEW = 8  # held-out images
_VIEWED_IMAGES, _VIEW_PAIRS = 128, 4


def _encoder(model: Any, preprocessing: Preprocessing) -> Encoder:
    """Raw images to pooled features, for our models, other mmengine models and functions."""
    if isinstance(model, Model):
        if type(model).extract_feat is not Model.extract_feat:
            return model
        backbone = for_inference(model.result)
        return lambda images: backbone(model.normalize(images))
    if not isinstance(model, nn.Module):
        return model

    def encode(images: Tensor) -> Tensor:
        inputs = preprocessing.normalize(images).contiguous()
        extract = getattr(model, "extract_feat", None)
        features = extract(inputs) if extract else model(inputs, mode="tensor")
        features = features[-1] if isinstance(features, list | tuple) else features
        return features.mean((2, 3)) if features.ndim == 4 else features

    return encode


def _groups(splits: Splits) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The groups of the queries and of the bank. Without any, copies of an image form one."""
    queries, bank = splits.queries, splits.bank
    if bank is None or queries.groups is not None or bank.groups is not None:
        return queries.groups, None if bank is None else bank.groups
    keys = image_keys(queries), image_keys(bank)
    return keys if len(as_keys(*keys)) < len(queries) + len(bank) else (None, None)


def _readable(values: np.ndarray | None, rows: dict[str, Tensor]) -> np.ndarray | None:
    """The values of those images that could be read."""
    return None if values is None or not rows else np.asarray(values)[rows["index"].numpy()]


class FeaturePass(Pass):
    """`speed` is the images a second of the fastest batch, which excludes loading and warm-up."""

    speed = 0.0

    def __init__(self, evaluators: Sequence[Evaluator], data: DataSettings, **options: Any) -> None:
        super().__init__(evaluators, data, **options)
        self.needs = {need for evaluator in self.evaluators for need in evaluator.needs}
        with ranks.together():
            self.splits = open_splits(data)
        self.scored, self.chooses = self.splits.queries, self.splits.chooses
        self._has_few = len(self.scored) < _FEW and self.splits.query_split != "train"
        if self._has_few and self.evaluators and not self.needs & {"labels", "bank"}:
            # Scores without labels need no held-out images, so training images make up the number.
            train = self.splits.train
            more = train.subset(sorted(train.sample_indices(2 * _FEW)))
            self.splits = dataclasses.replace(
                self.splits, queries=Chain([self.scored, more]), bank=None
            )
        for evaluator in self.evaluators:
            if self.splits.bank is None and evaluator.needs & {"labels", "bank"}:
                raise SelfsupError(
                    f"{getattr(evaluator, 'name', type(evaluator).__name__)} needs labels, and "
                    f"{data.val_source or data.source} has none. Use class folders or a labelled "
                    "list, or pass a labelled set as --val-data."
                )
        self._sets: dict[tuple[str, Preprocessing], EvaluationSet] = {}
        self._teachers: dict[Teacher, Tensor] = {}

    def run(self, model: Any) -> dict[str, float]:
        sharded = [e for e in self.evaluators if isinstance(e, NeighbourEvaluator)]
        whole_bank = any("bank" in e.needs for e in self.evaluators if e not in sharded)
        whole_bank |= self._has_few
        data, own_bank = self._extract(model, share_queries=bool(sharded), join_bank=whole_bank)
        parts = {}
        if sharded:
            own_bank = data.queries[:0] if own_bank is None else own_bank
            offset = sum(ranks.from_all(len(own_bank))[: rank()])
            for evaluator in sharded:
                with ranks.together():
                    part = evaluator.search(data.queries, own_bank, offset, data.device)
                parts[id(evaluator)] = ranks.to_first(part)
        scores = Measured()
        with ranks.together():
            for each in self.evaluators if rank() == 0 else ():
                found = parts.get(id(each))
                own = each.merge(found, data) if found else each(data)  # type: ignore[attr-defined]
                if repeated := sorted(scores.keys() & own.keys()):
                    raise SelfsupError(
                        f"Two evaluators both report '{repeated[0]}'. Put them in "
                        "ValidateHooks with different names."
                    )
                scores |= own
        return scores

    def features(self, model: Any) -> Features:
        """The features themselves, complete on the first process."""
        return self._extract(model, share_queries=False, join_bank=True)[0]

    def _extract(
        self, model: Any, *, share_queries: bool, join_bank: bool
    ) -> tuple[Features, Tensor | None]:
        """What the evaluators see, and this process's own part of the bank."""
        preprocessing, self.speed = self._preprocessing(model), 0.0
        encode, device = _encoder(model, preprocessing), device_of(model)
        batch_size = self.batch_size or inference_batch(preprocessing.image_size, device)
        options: dict[str, Any] = dict(device=device, batch_size=batch_size, workers=self.workers)

        def forward(name: str) -> dict[str, Tensor]:
            images = self._images(name, preprocessing)

            def rows(batch: dict[str, Any]) -> dict[str, Tensor]:
                began = time.perf_counter()
                features = encode(batch["inputs"]).float().cpu()
                self.speed = max(self.speed, len(features) / (time.perf_counter() - began))
                if name == "bank" and len(images) * features.shape[1] >= _HALF_PRECISION_FROM:
                    features = features.clamp(-_HALF_MAX, _HALF_MAX).half()
                labels = {} if batch.get("labels") is None else {"labels": batch["labels"]}
                return {"features": features, "index": batch["index"], **labels}

            return own_rows(images, rows, **options)

        def in_pairs(images: ImageSet) -> Tensor | None:
            """(images, 2, D), on the first process."""
            pairs = ViewPairs(images.in_format(preprocessing.pixels), preprocessing.image_size)

            def rows(batch: dict[str, Any]) -> dict[str, Tensor]:
                return {"pairs": torch.stack([encode(v).float() for v in batch["inputs"]], 1)}

            return join(own_rows(pairs, rows, **options)).get("pairs")

        with torch.no_grad():
            held, pairs, many = self.splits.queries, None, None
            queries = join(forward("queries"), everywhere=share_queries)
            bank = forward("bank") if "bank" in self.needs else {}
            if "views" in self.needs:
                pairs = in_pairs(held)
            if "many_views" in self.needs:
                # An image's views depend on its place in the set, so each repeat gets others.
                chosen = sample_rows(len(held), _VIEWED_IMAGES).numpy().repeat(_VIEW_PAIRS)
                many = in_pairs(held.subset(chosen))
            self._embed_with_teachers(device)
        if many is not None:
            many = many.view(-1, 2 * _VIEW_PAIRS, many.shape[2]).transpose(0, 1).contiguous()
        whole = join({key: rows for key, rows in bank.items() if join_bank or key != "features"})
        if not ranks.from_all(bool(queries))[0]:
            raise SelfsupError("None of the validation images can be read. Try `selfsup check`.")
        groups, learned = _groups(self.splits), None
        if self.splits.bank is not None:
            seen = self.data.seen | getattr(model, "seen_images", Seen())
            learned = among(self.splits.bank, seen.learned)
        data = Features(
            queries=queries.get("features", torch.empty(0)),
            query_labels=queries.get("labels"),
            bank=whole.get("features"),
            bank_labels=whole.get("labels"),
            classes=self.splits.queries.classes,
            views=None if pairs is None else (pairs[:, 0], pairs[:, 1]),
            device=str(device),
            query_groups=_readable(groups[0], queries),
            bank_groups=_readable(groups[1], whole),
            bank_learned=_readable(learned, whole),
            many_views=many,
            teachers=self._teachers,
        )
        return data, bank.get("features")

    def _embed_with_teachers(self, device: torch.device) -> None:
        for evaluator in self.evaluators:
            teacher = getattr(evaluator, "teacher", None)
            if isinstance(teacher, Teacher) and teacher not in self._teachers:
                with ranks.together():
                    backbone = load_backbone(teacher.weights)
                values = backbone.preprocessing.for_new_model(
                    teacher.image_size, self.data.crop_ratio
                )
                model = Model(backbone=backbone, preprocessing=values.to_dict()).eval().to(device)
                data = dataclasses.replace(self.data, image_size=None)
                own = FeaturePass([], data, workers=self.workers)
                self._teachers[teacher] = own.features(model).queries

    def _preprocessing(self, model: Any) -> Preprocessing:
        """The model's own, at the size that the data settings ask for, if any."""
        own = getattr(model, "preprocessing", None)
        if isinstance(own, Preprocessing):
            return own.at(self.data.image_size, self.data.crop_ratio)
        data = resolve_settings(self.data)
        usual = Preprocessing().for_new_model(data.image_size, data.crop_ratio)
        return usual.with_pixels(data.pixels or RGB)

    def _images(self, name: str, preprocessing: Preprocessing) -> EvaluationSet:
        if (name, preprocessing) not in self._sets:
            # Unreadable training images are skipped, as in training. Held-out ones are an error.
            trained_on = name == "bank" or self.splits.query_split == "train"
            lenient = self.data.skip_unreadable_val or (trained_on and not self.data.val_source)
            settings = dataclasses.replace(self.data, skip_unreadable_val=lenient)
            with ranks.together():
                images = EvaluationSet(getattr(self.splits, name), preprocessing, settings)
            self._sets[name, preprocessing] = images
        return self._sets[name, preprocessing]
