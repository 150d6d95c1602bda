import struct
import sys

import av
import numpy as np
import pytest

from selfsup.api.check import check
from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from tests.data.pictures import loaded, paths, picture, write_images


def write_video(path, frames=50, codec="libx264", seed=0):
    """25 frames a second of a moving picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, rate=25)
        stream.width, stream.height, stream.gop_size = 48, 32, 12
        stream.codec_context.thread_count = 1
        for n in range(frames):
            frame = av.VideoFrame.from_ndarray(np.roll(picture(seed, 48, 32), n, axis=1))
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("ending", "codec"),
    [
        ("mp4", "libx264"),
        ("mkv", "libx264"),
        ("mts", "libx264"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("mpg", "mpeg2video"),
    ],
)
def test_frames_in_any_order_are_those_of_playing_the_video(tmp_path, ending, codec):
    path = write_video(tmp_path / f"a.{ending}", codec=codec)
    with av.open(str(path)) as video:
        played = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    images = open_images(path, DataSettings(frame_interval=0.2))
    assert paths(images, tmp_path)[:2] == [f"a.{ending}#t=0.000", f"a.{ending}#t=0.200"]
    for order in (range(10), np.random.default_rng(0).permutation(10)):
        assert np.array_equal(loaded(images, order), [played[5 * n] for n in order])


def test_a_phone_video_is_turned_upright(tmp_path):
    level = write_video(tmp_path / "level.mp4", 2)
    # The last display matrix in the file is the track's.
    as_stored, quarter_left = (
        struct.pack(">9i", *np.int64([a, b, 0, -b, a, 0, 0, 0, 2**14]) << 16)
        for a, b in ((1, 0), (0, -1))
    )
    turned = tmp_path / "turned.mp4"
    turned.write_bytes(quarter_left.join(level.read_bytes().rsplit(as_stored, 1)))
    assert np.array_equal(open_images(turned).load(0), np.rot90(open_images(level).load(0)))


def test_each_video_is_one_group_with_its_folders_class(tmp_path):
    for seed, name in enumerate(("cat/1", "cat/2", "dog/1", "dog/2")):
        write_video(tmp_path / f"{name}.mp4", seed=seed)
    (tmp_path / "dog/cut.mp4").write_bytes(b"no video")
    splits = open_splits(DataSettings(source=tmp_path))
    assert splits.bank.classes == ("cat", "dog") and splits.queries.labels.tolist() == [0, 0, 1, 1]
    kept, held = ({p.partition("#")[0] for p in paths(s)} for s in (splits.train, splits.queries))
    assert len(kept) == len(held) == 2 and not kept & held
    assert any("cut.mp4" in problem for problem in check(tmp_path)["problems"])


def test_videos_among_photographs_count_when_asked_for(tmp_path, monkeypatch):
    write_images(tmp_path, ["a.png", "b.png"])
    write_video(tmp_path / "c.mp4")
    assert "data.frame_interval" in open_splits(DataSettings(source=tmp_path)).notes[0]
    assert len(open_images(tmp_path)) == 2
    assert len(open_images(tmp_path, DataSettings(frame_interval=0.5))) == 6
    with pytest.raises(SelfsupError, match="frame_interval must be"):
        open_images(tmp_path, DataSettings(frame_interval=-1))
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "d.mp4").touch()
    with pytest.raises(SelfsupError, match=r"pip install.*video"):
        open_images(tmp_path / "d.mp4")


def write_red(path, **tags):
    """(200, 40, 40), in the Y, Cb and Cr that BT.709's formulas give."""
    luma = 0.2126 * 200 + (1 - 0.2126) * 40
    chroma = [128 + 224 / 255 * gap for gap in ((40 - luma) / 1.8556, (200 - luma) / 1.5748)]
    planes = np.rint([16 + 219 / 255 * luma, *chroma]).astype(np.uint8)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=25, options={"qp": "0", "threads": "1", **tags})
        stream.width, stream.height, stream.pix_fmt = 48, 32, "yuv444p"
        frame = av.VideoFrame.from_ndarray(np.tile(planes[:, None, None], (1, 32, 48)), "yuv444p")
        video.mux([*stream.encode(frame), *stream.encode()])
    return path


def test_colours_and_shapes_are_those_that_a_player_shows(tmp_path):
    frame = open_images(write_red(tmp_path / "a.mp4", colorspace="bt709", sar="4/3")).load(0)
    assert frame.shape == (32, 64, 3) and np.abs(frame - [200, 40, 40]).max() <= 2


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_is_refused(tmp_path, transfer):
    with pytest.raises(SelfsupError, match=r"a\.mp4: it is HDR"):
        open_images(write_red(tmp_path / "a.mp4", color_trc=transfer))
