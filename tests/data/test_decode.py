import io
import pickle
import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from selfsup.data.pixels.decode import UnreadableImage, decode, image_size
from selfsup.data.pixels.resize import shrink
from tests.data.pictures import encoded, picture

pytestmark = pytest.mark.filterwarnings("error")

RGB = picture(0, 96, 64)
GREY = RGB[..., 0].copy()
LOSSLESS = {"PNG": {}, "BMP": {}, "TIFF": {}, "WEBP": {"lossless": True}, "PPM": {}}


def difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b.astype(int))


def grey_rgb(grey):
    return np.stack([grey] * 3, axis=2)


@pytest.mark.parametrize("kind", LOSSLESS)
def test_lossless_formats_are_exact_whatever_the_extension(tmp_path, kind):
    path = tmp_path / "wrong.jpg"
    path.write_bytes(encoded(RGB, kind, **LOSSLESS[kind]))
    pixels = decode(path)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    assert np.array_equal(pixels, RGB)
    assert image_size(path) == (96, 64)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_is_within_a_level_of_pillow(subsampling, progressive):
    data = encoded(RGB, "JPEG", subsampling=subsampling, progressive=progressive)
    assert difference(decode(data), np.asarray(Image.open(io.BytesIO(data)))).max() <= 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"])
def test_red_is_in_channel_0(kind):
    red = decode(encoded(Image.new("RGB", (16, 16), "red"), kind))
    assert difference(red, np.broadcast_to([255, 0, 0], (16, 16, 3))).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP"])
def test_grey(kind):
    options = {"quality": 100} if kind == "JPEG" else {}
    assert difference(decode(encoded(GREY, kind, **options)), grey_rgb(GREY)).max() <= 1


def test_one_bit():
    assert np.array_equal(decode(encoded(GREY > 128)), grey_rgb((GREY > 128) * 255))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "TIFF"])
def test_palette(kind):
    palette = np.array([[255, 0, 0], [0, 80, 200], [9, 9, 9]], np.uint8)
    image = Image.fromarray(GREY % 3)
    image.putpalette(palette.tobytes())
    assert np.array_equal(decode(encoded(image, kind)), palette[GREY % 3])
    if kind in ("PNG", "GIF"):
        palette[2] = 255
        assert np.array_equal(decode(encoded(image, kind, transparency=2)), palette[GREY % 3])


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("colour", [RGB, GREY[..., None]], ids=["rgba", "grey-alpha"])
def test_alpha_is_shown_on_white(kind, colour):
    alpha = picture(1, 96, 64)[..., :1]
    data = encoded(np.dstack([colour, alpha]), kind, **LOSSLESS[kind])
    shown = np.rint(colour * (alpha / 255) + (255 - alpha))
    assert difference(decode(data), np.broadcast_to(shown, RGB.shape)).max() <= 1


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    black = np.full((64, 96, 1), 51, np.uint8)
    inks = Image.frombytes("CMYK", (96, 64), np.dstack([255 - RGB, black]).tobytes())
    options = {"quality": 100} if kind == "JPEG" else {}
    assert difference(decode(encoded(inks, kind, **options)), np.rint(RGB * 0.8)).max() <= 3
    damaged_profile = encoded(inks, kind, icc_profile=b"nonsense", **options)
    assert difference(decode(damaged_profile), np.rint(RGB * 0.8)).max() <= 3


@pytest.mark.parametrize("extension", [".png", ".tiff"])
def test_16_bits_are_scaled_not_clipped(extension):
    for image, shown in ((GREY, grey_rgb(GREY)), (RGB[..., ::-1], RGB)):
        data = cv2.imencode(extension, image.astype(np.uint16) * 257)[1].tobytes()
        assert np.array_equal(decode(data), shown)


def test_32_bit_and_big_endian_tiffs():
    deep = GREY.astype(np.int32) * 257
    big_endian = Image.frombytes("I;16B", (96, 64), deep.astype(">u2").tobytes())
    for image in (deep, GREY.astype(np.int32), (GREY / 255).astype(np.float32), big_endian):
        assert np.array_equal(decode(encoded(image, "TIFF")), grey_rgb(GREY))
    signed = np.array([[-1000, 0, 1000, np.nan]], np.float32)
    assert decode(encoded(signed, "TIFF"))[0, :3, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("odd", "shown"), [(1.1, 255), (-0.1, 0), (-9999, 0), (-3.4e38, 0), (3.4e38, 0)]
)
def test_one_odd_float_leaves_the_others_as_they_are(odd, shown):
    values = np.array([[0.2, 1, odd]], np.float32)
    assert decode(encoded(values, "TIFF"))[0, :, 0].tolist() == [51, 255, shown]


def test_a_deep_tiff_in_which_zero_is_white():
    data = encoded(GREY.astype(np.uint16) * 257, "TIFF")
    black_is_zero = struct.pack("<HHII", 262, 3, 1, 1)
    assert data.count(black_is_zero) == 1
    data = data.replace(black_is_zero, struct.pack("<HHII", 262, 3, 1, 0))
    assert np.array_equal(decode(data), grey_rgb(255 - GREY))


def test_an_animation_gives_its_first_frame():
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    data = encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])
    assert decode(data)[0, 0].tolist() == [255, 0, 0]


# What each EXIF orientation stores, for an upright picture `x`.
STORED = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.transpose(1, 0, 2),
    6: lambda x: np.rot90(x),
    7: lambda x: x[::-1, ::-1].transpose(1, 0, 2),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation(tmp_path, kind):
    options = LOSSLESS.get(kind, {"quality": 100, "subsampling": 0})
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif.endian = "<" if orientation % 2 else ">"
        exif[0x010F], exif[0x0112] = "maker", orientation
        path = tmp_path / f"{orientation}.{kind}"
        path.write_bytes(encoded(store(RGB).copy(), kind, exif=exif, **options))
        assert difference(decode(path), RGB).max() <= 4, orientation
        assert image_size(path) == (96, 64)


def test_broken_exif_and_stray_bytes_do_no_harm():
    data = encoded(RGB, "JPEG")
    broken = encoded(RGB, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\0\0")
    at = data.index(b"\xff\xdb")
    for odd in (broken, data + b"trailer", data[:at] + b"\0\0\0" + data[at:]):
        assert difference(decode(odd), decode(data)).max() <= 1
        assert image_size(odd) == (96, 64)


@given(
    st.integers(1, 300), st.integers(1, 300), st.integers(1, 80), st.sampled_from(["RGB", "CMYK"])
)
def test_scaled_decoding_keeps_the_shorter_side(width, height, min_side, mode):
    pixels = decode(encoded(Image.new(mode, (width, height)), "JPEG"), min_side)
    assert min(min_side, width, height) <= min(pixels.shape[:2]) <= 2 * min_side + 40
    assert pixels.shape[:2] in [(-(-height // n), -(-width // n)) for n in (1, 2, 4, 8)]


def test_scaled_decoding_shows_the_same_picture():
    data = encoded(picture(3, 512, 384), "JPEG", quality=90)
    for side, shape in ((192, (192, 256, 3)), (90, (96, 128, 3)), (20, (48, 64, 3))):
        small = decode(data, side)
        assert small.shape == shape
        assert difference(shrink(small, side), shrink(decode(data), side)).mean() < 2


def test_scaled_decoding_of_photographs(real_data):
    for path in sorted(real_data.glob("photos/*/*.jpg"))[::20]:
        small, full = decode(path, 64), Image.open(path).convert("RGB")
        n = round(full.width / small.shape[1])
        assert n > 1 and difference(small, np.asarray(full.reduce(n))).mean() < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"])
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_truncated_and_empty_files_are_reported_by_path(tmp_path, monkeypatch, kind, share):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as importing lightly does
    data, path = encoded(RGB, kind), tmp_path / "cut.img"
    path.write_bytes(data[: int(share * len(data))])
    with pytest.raises(UnreadableImage, match=r"cut\.img") as caught:
        decode(path)
    assert caught.value.path == str(path) and caught.value.reason
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_jpeg_with_a_hole_is_not_filled_with_grey():
    data = encoded(picture(0, 256, 256), "JPEG")
    with pytest.raises(UnreadableImage, match="missing"):
        decode(data[: len(data) // 2] + b"\xff\xd9")


def test_the_error_crosses_processes(tmp_path):
    with pytest.raises(UnreadableImage, match="no such file") as caught:
        decode(tmp_path / "gone.jpg")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.path, copy.reason) == (caught.value.path, caught.value.reason)
    assert str(UnreadableImage(str(copy))) == str(copy)


def test_too_many_pixels_are_refused_before_allocating():
    jpeg, png = bytearray(encoded(RGB, "JPEG")), bytearray(encoded(RGB))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    struct.pack_into(">II", png, 16, 60000, 60000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    decode(encoded(RGB))  # so that Pillow's own imports are not counted
    tracemalloc.start()
    try:
        for data in (jpeg, png):
            with pytest.raises(UnreadableImage, match=r"60,000 x 60,000 .*data\.max_pixels"):
                decode(bytes(data))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_our_limit_replaces_pillows(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert decode(encoded(RGB), max_pixels=96 * 64).shape == RGB.shape
    with pytest.raises(UnreadableImage):
        decode(encoded(RGB), max_pixels=96 * 64 - 1)
    assert Image.MAX_IMAGE_PIXELS == 10


@given(st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "WEBP"]), st.data())
def test_damage_gives_a_picture_or_our_error(kind, draw):
    data = bytearray(encoded(picture(0), kind))
    for _ in range(3):
        data[draw.draw(st.integers(0, len(data) - 1))] = draw.draw(st.integers(0, 255))
    try:
        pixels = decode(bytes(data), max_pixels=10**6)
    except UnreadableImage as error:
        assert error.reason
    else:
        assert pixels.dtype == np.uint8 and pixels.shape[2] == 3
