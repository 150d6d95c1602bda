"""Each reader against the array that was written, or against its own library."""

import io
import os
import re
import struct
import sys
import tracemalloc
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from selfsup.data.pixels.decode import UnreadableImage, decode, image_size, opened, read_bands
from selfsup.errors import SelfsupError
from tests.data.pictures import encoded, picture

pytestmark = pytest.mark.filterwarnings("error")


def scene(bands, dtype="uint16", height=45, width=70):
    values = np.random.default_rng(bands).integers(0, 4096, (height, width, bands))
    return (values - 2000 * (np.dtype(dtype).kind != "u")).astype(dtype)


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


GREY = dict(photometric="minisblack")
LAYOUTS = {
    "interleaved": lambda x, **o: tiff(x, planarconfig="contig", **GREY, **o),
    "planar": lambda x, **o: tiff(x.transpose(2, 0, 1), planarconfig="separate", **GREY, **o),
    "pages": lambda x, **o: tiff(x.transpose(2, 0, 1), **GREY, **o),
    "ome": lambda x, **o: tiff(x.transpose(2, 0, 1), ome=True, metadata={"axes": "CYX"}, **o),
}
STORAGE = [
    {},
    dict(byteorder=">", bigtiff=True),
    dict(compression="lzw", rowsperstrip=7),
    dict(compression="zlib", predictor=True, tile=(16, 32)),
    dict(compression="zstd", tile=(32, 16)),
    dict(compression="packbits"),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    st.sampled_from([2, 5, 16]),
    st.sampled_from(["uint8", "uint16", "int16", "float32"]),
    st.sampled_from(STORAGE),
    st.tuples(st.integers(0, 44), st.integers(0, 69), st.integers(1, 50)),
)
def test_tiff_bands_whole_and_in_part(layout, bands, dtype, storage, corner):
    values = scene(bands, dtype)
    data = LAYOUTS[layout](values, **storage)
    read = read_bands(data).values
    assert read.dtype == dtype and np.array_equal(read, values) and image_size(data) == (70, 45)
    top, left, side = corner
    box = slice(top, top + side), slice(left, left + side)
    assert np.array_equal(read_bands(data, box=box).values, values[box])


@pytest.mark.parametrize("storage", [{}, dict(compression="zlib")])
def test_an_array_saved_as_a_tiff_without_naming_its_axes(storage):
    values = scene(5)
    assert np.array_equal(read_bands(tiff(values, **storage)).values, values)
    assert np.array_equal(
        read_bands(tiff(values, **storage), box=np.s_[3:9, 5:7]).values, values[3:9, 5:7]
    )


@pytest.mark.parametrize("options", [dict(imagej=True), dict(ome=True, compression="zlib")])
def test_time_and_depth_are_frames(options):
    stack = scene(12).transpose(2, 0, 1).reshape(2, 3, 2, 45, 70)
    with opened(tiff(stack, metadata={"axes": "TZCYX"}, **options)) as raster:
        assert raster.frames == 6
        assert np.array_equal(raster.read(4).values, stack[1, 1].transpose(1, 2, 0))


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_three_bands_of_bytes_are_a_colour_picture(layout, compression):
    assert np.array_equal(decode(LAYOUTS[layout](picture(0), compression=compression)), picture(0))


def test_a_tiff_compressed_as_webp():
    assert np.array_equal(decode(tiff(picture(0), compression="webp")), picture(0))


def test_the_further_pages_of_a_bilevel_tiff_are_counted():
    with opened(tiff(np.zeros((5, 8, 8), bool))) as raster:
        assert raster.others == 4


def test_a_band_tagged_as_alpha_is_untouched():
    values = scene(4, "uint8")
    for kind in ("unassalpha", "assocalpha"):
        read = read_bands(tiff(values, photometric="rgb", extrasamples=[kind]))
        assert read.alpha and np.array_equal(read.values, values)


def test_a_slide_in_jpeg_tiles():
    data = tiff(picture(1, 200, 150), compression="jpeg", tile=(64, 64))
    box = np.s_[50:140, 60:200]
    assert np.array_equal(read_bands(data, box=box).values, tifffile.imread(io.BytesIO(data))[box])


@pytest.mark.parametrize("options", [{}, dict(compression="zlib", tile=(128, 128))])
def test_a_tile_does_not_decode_its_scene(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((2048, 2048), np.uint16), **options)
    with pytest.raises(UnreadableImage, match=r"data\.tile"):
        read_bands(tmp_path / "a.tif", 10**6)
    tracemalloc.start()
    tile = read_bands(tmp_path / "a.tif", 10**6, box=np.s_[900:1000, 900:1000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tile.values.shape == (100, 100, 1) and peak < 2**20


def test_tiff_tags():
    values = scene(1)
    tags = [(274, "H", 1, 6), (42113, "s", 0, "7")]
    read = read_bands(tiff(values[..., 0], photometric="miniswhite", extratags=tags[:1]))
    assert np.array_equal(read.values, np.rot90(65535 - values, -1))
    assert read_bands(tiff(values[..., 0], extratags=tags[1:])).nodata == 7


def test_without_tifffile_pillow_reads_only_what_it_reads_whole(monkeypatch):
    grey, many = tiff(scene(1)[..., 0]), [LAYOUTS[name](scene(5)) for name in ("pages", "planar")]
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert np.array_equal(read_bands(grey).values, scene(1))
    for data in many:
        with pytest.raises(SelfsupError, match=r"\[tiff\]") as caught:
            read_bands(data)
        assert not isinstance(caught.value, UnreadableImage)


@pytest.mark.parametrize("bands", [1, 3, 4])
def test_16_bit_png(bands):
    values = scene(bands)
    data = cv2.imencode(".png", values[..., [2, 1, 0, 3][:bands]] if bands > 1 else values)[1]
    assert np.array_equal(read_bands(data.tobytes()).values, values)


def test_npy(tmp_path):
    values = scene(6, "float32")
    for array in (values, values.transpose(2, 0, 1), np.asfortranarray(values).astype(">f4")):
        np.save(tmp_path / "a.npy", array)
        for source in (tmp_path / "a.npy", npy(array)):
            assert np.array_equal(read_bands(source).values, values)
    for array, reason in ((np.array([{}]), "pickled"), (np.zeros(5), "not an image")):
        with pytest.raises(UnreadableImage, match=reason):
            read_bands(npy(array))


def test_heic():
    import pillow_heif

    image, file = picture(0, 96, 64), io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = pillow_heif.from_pillow(Image.fromarray(np.rot90(image)))
    stored.save(file, quality=-1, chroma=444, exif=exif.tobytes())
    assert np.abs(decode(file.getvalue()).astype(int) - image).max() <= 3
    assert image_size(file.getvalue()) == (96, 64)


def test_orientation_wherever_it_stands():
    image, exif = picture(0), Image.Exif()
    exif[0x0112] = 6
    png, body = encoded(image), b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    jpeg = encoded(image, "JPEG", exif=exif)
    start = jpeg.index(b"\xff\xe1")
    end, scan = (
        start + 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big"),
        jpeg.index(b"\xff\xda"),
    )
    late = jpeg[:start] + jpeg[end:scan] + jpeg[start:end] + jpeg[scan:]
    for data in (png[:-12] + chunk + png[-12:], encoded(image, "JPEG", xmp=xmp), late):
        shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert shown.shape == (24, 16, 3) and image_size(data) == (16, 24)
        assert np.abs(decode(data).astype(int) - shown).max() <= 1


def test_large_metadata():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<li>edit</li>" * 100_000, zip=True)
    assert np.array_equal(decode(encoded(picture(0), pnginfo=notes)), picture(0))


def test_huge_files_and_pipes_are_reported_without_being_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    for name, start in (("video.jpg", b"RIFF"), ("padded.jpg", encoded(picture(0), "JPEG"))):
        (tmp_path / name).write_bytes(start)
        os.truncate(tmp_path / name, 6 * 10**9)
    reasons = {"pipe": "not a regular file", "video": "not an image", "padded": "too many"}
    for name, reason in reasons.items():
        with pytest.raises(UnreadableImage, match=reason):
            decode(Path(tmp_path, f"{name}.jpg"))
    with pytest.raises(UnreadableImage, match="regular"):
        image_size(tmp_path / "pipe.jpg")


def ndpi(image):
    """Hamamatsu's layout: 64-bit offsets, and one JPEG whose restart markers make tiles."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", subsampling=0, restart_marker_blocks=2)
    jpeg, (height, width) = file.getvalue(), image.shape[:2]
    scan = jpeg.index(b"\xff\xda") + 14
    starts = [scan, *(m.end() for m in re.compile(rb"\xff[\xd0-\xd7]").finditer(jpeg, scan))]
    table = struct.pack(f"<{len(starts)}I", *starts)
    numbers = {256: width, 257: height, 258: 8, 259: 7, 262: 6, 273: 12 + len(table), 277: 3}
    numbers |= {278: height, 279: len(jpeg), 65420: 1}
    tags = [(code, 4, 1, value) for code, value in numbers.items()]
    tags += [(271, 2, 2, ord("H")), (65426, 4, len(starts), 12)]
    entries = b"".join(struct.pack("<HHII", *tag) for tag in sorted(tags))
    directory = struct.pack("<H", len(tags)) + entries + bytes(8 + 4 * len(tags))
    return b"II*\0" + struct.pack("<Q", 12 + len(table + jpeg)) + table + jpeg + directory, jpeg


def test_tiles_of_an_ndpi_slide(tmp_path):
    slide, jpeg = ndpi(picture(0, 64, 48))
    (tmp_path / "a.ndpi").write_bytes(slide)
    for box in (np.s_[:, :], np.s_[5:30, 20:50]):
        tile = read_bands(tmp_path / "a.ndpi", frame=0, box=box).values
        assert np.abs(tile.astype(int) - np.array(Image.open(io.BytesIO(jpeg)))[box]).max() <= 1
    with open(tmp_path / "a.ndpi", "r+b") as file:  # the directory again, past 4 GB of hole
        directory = slide[struct.unpack_from("<Q", slide, 4)[0] :]
        os.pwrite(file.fileno(), directory, 2**32 + 16)
        os.pwrite(file.fileno(), struct.pack("<Q", 2**32 + 16), 4)
    assert image_size(tmp_path / "a.ndpi") == (64, 48)


@pytest.mark.parametrize("write", [npy, LAYOUTS["planar"]])
def test_bands_count_towards_the_limit(write):
    assert read_bands(write(scene(4)), max_pixels=45 * 70).values.shape == (45, 70, 4)
    with pytest.raises(UnreadableImage, match=r"of 16 bands.*data\.max_pixels"):
        read_bands(write(scene(16)), max_pixels=3 * 45 * 70)


def test_avif():
    file = io.BytesIO()
    Image.new("RGB", (16, 16), (200, 40, 40)).save(file, "AVIF", max_threads=1)
    assert np.abs(decode(file.getvalue()) - [200, 40, 40]).max() <= 3
