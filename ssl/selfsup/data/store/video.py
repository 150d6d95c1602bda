"""Video files as frames at an interval. Each video is one group."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from selfsup.console import progress
from selfsup.data.fingerprints import Fingerprint
from selfsup.data.images import Chain, ImageSet, unnamed
from selfsup.data.names import is_url, is_video_name
from selfsup.data.pixels.decode import UnreadableImage
from selfsup.data.store.stored import Arrays, StoredFile, indexed
from selfsup.errors import SelfsupError, missing_extra

_INTERVAL = 1.0
_SAMPLE = 64  # paths to look at, to learn whether a set has videos
# Only these formats: a playlist would make FFmpeg open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf,m4v,h264"}
_HDR = (16, 18)  # PQ and HLG, among the transfer functions of ITU-T H.273

_threads = threading.local()  # each thread keeps its last video open


@contextlib.contextmanager
def _pyav(name: str) -> Iterator[Any]:
    """Yields PyAV, and turns its errors into an UnreadableImage called `name`."""
    try:
        import av
    except ImportError:
        raise missing_extra("PyAV, which reads video,", "video") from None
    try:
        yield av
    except av.FFmpegError as error:
        raise UnreadableImage(name, str(error.strerror).lower()) from None


def _scan(file: StoredFile) -> Arrays:
    """The time stamps of all frames and of the key frames, without decoding."""
    with _pyav(file.name) as av, av.open(file.place, container_options=_OPTIONS) as video:
        if not video.streams.video:
            raise UnreadableImage(file.name, "it holds no video")
        stream = video.streams.video[0]
        if stream.codec_context.color_trc in _HDR:
            raise UnreadableImage(
                file.name, "it is HDR. Convert it to SDR first, as FFmpeg's tonemap filter does"
            )
        aspect = float(stream.sample_aspect_ratio or 1)
        packets = (packet for packet in video.demux(stream) if packet.size)
        rows = [(p.pts, p.is_keyframe, p.is_discard) for p in packets if p.pts is not None]
        stamps, is_key, is_cut = np.array(sorted(rows), np.int64).reshape(-1, 3).T
        if not is_key.any():
            raise UnreadableImage(file.name, "it has no key frame with a time")
        keys = stamps[is_key > 0]
        return {
            "stamps": stamps[(is_cut == 0) & (stamps >= keys[0])],
            "keys": keys,
            "tick": np.array(float(stream.time_base)),
            "pixels": np.array(stream.width * stream.height * max(aspect, 1)),
            "aspect": np.array(aspect),
        }


class _Cursor:
    """An open video. It finds a frame by counting from a key frame: AVI times only those."""

    def __init__(self, file: StoredFile, index: Arrays, av: Any) -> None:
        self.file, self.process = file, os.getpid()
        self._stamps, self._keys = index["stamps"], index["keys"]
        self._video = av.open(file.place, container_options=_OPTIONS)
        self._stream = self._video.streams.video[0]
        self._stream.codec_context.thread_count = 1
        self._frames: Iterator[Any] = iter(())
        self._key, self._next = -1, 0

    def frame(self, number: int) -> Any:
        key = int(self._keys.searchsorted(self._stamps[number], side="right")) - 1
        # Reading on is cheaper than seeking, when frames are asked for in order.
        if (key != self._key or number < self._next) and not self._seek(key):
            return None
        self._key = -1  # if decoding raises, the next call must seek
        found = next(itertools.islice(self._frames, number - self._next, None), None)
        self._key, self._next = key, number + 1
        return found

    def _seek(self, key: int) -> bool:
        self._key, stamp = -1, int(self._keys[key])
        self._next = int(self._stamps.searchsorted(stamp))
        # Seeking is inexact in some formats. If it passes the key frame, start further back.
        for start in (stamp, int(self._keys[max(key - 1, 0)]), 0):
            self._video.seek(start, stream=self._stream)
            frames = self._video.decode(self._stream)
            first = next((f for f in frames if f.pts is not None and f.pts >= stamp), None)
            if first is not None and first.pts == self._stamps[self._next]:
                self._frames = itertools.chain([first], frames)
                return True
        return False


class _Frames(ImageSet):
    """The first frame in each interval of one video."""

    def __init__(self, path: str, interval: float, max_pixels: int) -> None:
        self._file, self.max_pixels = StoredFile(path), max_pixels
        index = indexed("video 2", self._file, _scan)
        if index["pixels"] > max_pixels:
            raise UnreadableImage(path, "its frames exceed data.max_pixels")
        seconds = (index["stamps"] - index["stamps"][:1]) * index["tick"]
        self._numbers = np.unique(np.floor(seconds / interval + 1e-6), return_index=True)[1]
        self._index, self._seconds = index, seconds[self._numbers]

    def __len__(self) -> int:
        return len(self._numbers)

    def path(self, index: int) -> str:
        return f"{self._file.name}#t={self._seconds[index]:.3f}"

    def load(self, index: int, min_side: int | None = None) -> np.ndarray:
        self._file.open().close()  # raises if the file has changed
        with _pyav(self.path(index)) as av:
            cursor = getattr(_threads, "cursor", None)
            if cursor is None or (cursor.file, cursor.process) != (self._file, os.getpid()):
                cursor = _threads.cursor = _Cursor(self._file, self._index, av)
            frame = cursor.frame(int(self._numbers[index]))
            if frame is None:
                raise UnreadableImage(self.path(index), "the frame does not decode")
            width = max(1, round(frame.width * float(self._index["aspect"])))
            pixels = frame.to_ndarray(width=width, height=frame.height, format="rgb24")
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))

    def fingerprint(self, indices: np.ndarray) -> Fingerprint:
        return self._file.fingerprint(self._numbers[indices])


def as_frames(
    images: ImageSet, interval: float | None, faults: list[str], notes: list[str]
) -> ImageSet:
    """`images` with each video replaced by its frames, which get its label and group."""
    is_number = isinstance(interval, int | float) and not isinstance(interval, bool)
    if interval is not None and not (is_number and interval > 0):
        raise SelfsupError(f"data.frame_interval must be seconds above 0, not {interval!r}.")
    tried = range(0, len(images), 1 if interval else len(images) // _SAMPLE + 1)
    if not any(is_video_name(images.path(row)) for row in tried):
        return images
    paths = images.paths()
    stills = [row for row, path in enumerate(paths) if not is_video_name(path)]
    videos = [row for row, path in enumerate(paths) if is_video_name(path)]
    parts, rows, failures = [images.subset(stills)], [np.array(stills, np.int64)], []
    for row in progress(videos, "Indexing videos", len(videos)):
        if is_url(paths[row]):
            raise SelfsupError(f"{paths[row]} is a video at a URL. Download or mount it.")
        try:
            if not os.path.isfile(paths[row]):
                raise UnreadableImage(paths[row], "there is no such file")
            parts.append(_Frames(paths[row], interval or _INTERVAL, images.max_pixels))
            rows.append(np.full(len(parts[-1]), row))
        except UnreadableImage as error:
            failures.append(f"{error.path}: {error.reason}")
    if failures:
        faults.append(f"Left out {len(failures):,} unreadable video(s), such as {failures[0]}.")
        notes.append(faults[-1])
    if images.groups is None:
        images = images.grouped(unnamed(np.arange(len(paths))))
    repeated, frames = images.subset(np.concatenate(rows)), Chain(parts)
    frames.targets, frames.groups = repeated.targets, repeated.groups
    notes.append(
        f"{len(parts) - 1:,} video(s) give {len(frames) - len(stills):,} frames, one every "
        f"{interval or _INTERVAL:g} s (data.frame_interval). Each video stays in one split."
    )
    return frames
