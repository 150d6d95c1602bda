"""A frozen teacher, and its features of a set's unaugmented images, kept on disk."""

from __future__ import annotations

import contextlib
import hashlib
import time
import zipfile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selfsup.backbones.base import Backbone
from selfsup.console import logger
from selfsup.data.store.cache_folder import cache_folder, locked, make_room, mark_used
from selfsup.errors import SelfsupError
from selfsup.evaluation.base import Features
from selfsup.evaluation.leave_one_out import LeaveOneOut
from selfsup.evaluation.outcomes import compare
from selfsup.models.training_data import Encoder, TrainingData
from selfsup.ops import ranks
from selfsup.ops.distributed import world_size
from selfsup.storage.atomic import atomic_path
from selfsup.storage.preprocessing import Preprocessing

_FORMAT_VERSION = 1
_MOST_BYTES = 2**31  # of features, held by each process
_BUDGET_SHARE = 0.6  # past this, a run is too short to see images twice
_LABELS = 300  # enough to notice a much weaker teacher


def warn_if_weaker(teacher: Encoder, student: Encoder, data: TrainingData) -> None:
    """Warn if the teacher's kNN accuracy on the labelled training images is below the student's."""
    if (sample := data.labelled(_LABELS)) is None:
        return
    (pixels, labels, classes), outcomes = sample, []
    for encoder in (teacher, student):
        rows = data.encode(encoder, pixels).cpu()
        split = Features(rows[:1], labels[:1], rows[1:], labels[1:], classes=classes)
        outcomes += LeaveOneOut()(split).outcomes.values()  # type: ignore[attr-defined]
    if len(outcomes) == 2 and (gap := compare(*outcomes)).value < 0:
        logger.warning(
            f"The teacher scores below the student: {outcomes[0].score:.1f} against "
            f"{outcomes[1].score:.1f} in nearest-neighbour accuracy on {len(labels)} labelled "
            f"images, {'beyond' if gap.high < 0 else 'within'} the noise. Distilling may do "
            "harm. Try another --teacher, a larger model.teacher_size, or simclr."
        )


def input_size(teacher: Backbone, student_size: int, asked: int | None = None) -> int:
    """The side at which `teacher` sees the images, in whole patches."""
    # Half the size a teacher was trained at keeps most of its quality for a quarter of the cost.
    # The size of a DINOv2 is that of its last epochs only, hence the limit of 224.
    own = teacher.preprocessing.image_size
    size = asked or min(own, max(student_size, min(own, 224) // 2))
    patch = getattr(teacher, "patch_size", 1)
    return max(1, round(size / patch)) * patch


class FrozenTeacher:
    """A backbone that is given the student's input at its own size and in its own normalisation.

    It is no `nn.Module`, so it stays out of checkpoints, of the optimiser and of DDP.
    """

    def __init__(
        self, backbone: Backbone, student: Preprocessing, size: int | None, device: torch.device
    ) -> None:
        self.backbone = backbone.requires_grad_(False).eval()
        self.backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        own = backbone.preprocessing
        self.size = input_size(backbone, student.image_size, size)
        self.channels = list(range(own.channels))
        if own.channels != student.channels:  # an RGB teacher sees what a picture would show
            if own.channels != 3:
                raise SelfsupError(
                    f"The teacher takes {own.pixels}, but the images are {student.pixels}."
                )
            self.channels = list(student.pixels.shown)
        mean, std, own_mean, own_std = (
            torch.tensor(values, device=device).view(1, -1, 1, 1)
            for values in (student.mean, student.std, own.mean, own.std)
        )
        mean, std = mean[:, self.channels], std[:, self.channels]
        self.scale, self.shift = std / own_std, (mean - own_mean) / own_std

    def _fitted(self, images: Tensor) -> Tensor:
        if images.shape[1] != len(self.channels):
            images = torch.stack([images[:, channel] for channel in self.channels], dim=1)
        images = images * self.scale + self.shift
        if images.shape[2:] == (self.size, self.size):
            return images
        shrinks = max(images.shape[2:]) > self.size
        return F.interpolate(images, self.size, mode="bicubic", antialias=shrinks)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        return self.backbone(self._fitted(images))

    @torch.no_grad()
    def with_patches(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled features and the last map."""
        features, maps = self.backbone.features_and_maps(self._fitted(images))
        return features, maps[-1]


class TeacherFeatures:
    """The teacher's float16 features by image index.

    They are the same whether they come from the disk, from one pass at the start or from each
    step, so the cache changes a run's speed and nothing else. An entry is named by a digest of
    the teacher and of the pixels themselves, and cannot go stale.
    """

    def __init__(self, teacher: FrozenTeacher, data: TrainingData) -> None:
        self._teacher, self._data = teacher, data
        self._table: Tensor | None = None
        self._digest = hashlib.sha256(
            repr((_FORMAT_VERSION, teacher.size, data.dtype, data.device.type)).encode()
        )
        self._digest.update(repr((teacher.backbone.spec, data.preprocessing)).encode())
        for value in (teacher.scale, teacher.shift, *teacher.backbone.state_dict().values()):
            self._digest.update(value.cpu().contiguous().numpy().tobytes())
        if ranks.from_first(self._worth_precomputing):
            self._table = self.of(np.arange(len(data))).to(data.device)

    def _worth_precomputing(self) -> bool:
        """Whether to go through the whole set once, rather than run the teacher at each step."""
        data = self._data
        if 2 * len(data) * self._teacher.backbone.out_features > _MOST_BYTES:
            return False
        if data.seconds is None:
            return data.epochs is None or data.epochs >= 1
        pixels = data.pixels(range(min(len(data), data.chunk)))
        if not len(pixels):
            return True
        self._compute(pixels[:1])  # the first call chooses kernels
        began = time.perf_counter()
        self._cached(pixels)
        needed = (time.perf_counter() - began) * len(data) / len(pixels) / world_size()
        if needed > _BUDGET_SHARE * data.seconds:
            logger.info(f"A pass of the teacher would take {needed:.0f} s. It runs at each step.")
        return needed <= _BUDGET_SHARE * data.seconds

    def of(self, indices: np.ndarray) -> Tensor:
        """Rows for sorted `indices`, on the CPU. All processes call this."""
        if self._table is not None:
            return self._table[indices].cpu()
        return self._data.map(self._cached, indices, "teacher")

    def __getitem__(self, indices: Tensor) -> Tensor:
        if self._table is not None:
            return self._table[indices]
        return self._compute(self._data.pixels(indices.tolist()))

    def _compute(self, pixels: Tensor) -> Tensor:
        return self._data.encode(self._teacher, pixels).clamp(-6e4, 6e4).half()

    def _cached(self, pixels: Tensor) -> Tensor:
        digest = self._digest.copy()
        digest.update(pixels.permute(0, 2, 3, 1).contiguous().numpy().data)
        key = digest.hexdigest()[:32]
        entry = cache_folder() / f"teacher-{key}.npz"
        with locked(key):
            # The archive's checksum finds a damaged entry, which is then made again.
            with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                with np.load(entry) as stored:
                    features = torch.from_numpy(stored["features"])
                mark_used(entry)
                return features
            features = self._compute(pixels).cpu()
            with contextlib.suppress(OSError, SelfsupError):  # a full disk only costs time
                if make_room(features.nbytes, 0) >= features.nbytes:
                    with atomic_path(entry) as scratch, open(scratch, "wb") as file:
                        np.savez(file, features=features.numpy())
        return features
