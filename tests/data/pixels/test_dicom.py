import io
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_windowing

from selfsup.data.formats import find_format
from selfsup.data.images import FileSet
from selfsup.data.parts import in_parts
from selfsup.data.pixels.decode import UnreadableImage, decode, opened, read_bands
from selfsup.data.pixels.dicom import is_dicom_file
from selfsup.data.pixels.levels import missing
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
STORED = np.arange(3 * 20 * 30, dtype=np.uint16).reshape(3, 20, 30)


def written(stored, photometric="MONOCHROME2", **tags):
    dataset, file = Dataset(), io.BytesIO()
    dataset.set_pixel_data(stored, photometric, 12)
    dataset.update({"SOPClassUID": pydicom.uid.CTImageStorage, "PatientName": "Secret", **tags})
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def pydicoms_own(path):
    """(frames, H, W, bands) after rescaling, or None where pydicom gives no pixels."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dataset = pydicom.dcmread(path, force=True)
            values = dataset.pixel_array
            if dataset.PhotometricInterpretation == "PALETTE COLOR":
                values = apply_color_lut(values, dataset)
            elif dataset.SamplesPerPixel == 1:
                values = apply_modality_lut(values, dataset)
            frames = int(dataset.get("NumberOfFrames") or 1)
    except Exception:
        return None
    return values.reshape(frames, dataset.Rows, dataset.Columns, -1)


def assert_equal_to_pydicom(paths):
    compared = 0
    for path in paths:
        if (expected := pydicoms_own(path)) is not None:
            with opened(path) as raster:
                assert raster.frames == len(expected), path
                for frame in {0, len(expected) - 1}:
                    assert np.array_equal(raster.read(frame).values, expected[frame]), path
            compared += 1
    return compared


@pytest.mark.filterwarnings("error")
def test_pydicoms_samples():
    assert assert_equal_to_pydicom(sorted(SAMPLES.glob("*.dcm"))) > 40


def test_real_slices(real_data):
    assert assert_equal_to_pydicom(sorted(real_data.glob("mri/*.dcm"))) == 24


def test_monochrome1_is_inverted_and_the_window_is_pydicoms(tmp_path):
    tags = dict(RescaleSlope=2, RescaleIntercept=-100, WindowCenter=[400, 9], WindowWidth=[600, 9])
    dataset = pydicom.dcmread(io.BytesIO(written(STORED[0], **tags)))
    shown = apply_windowing(apply_modality_lut(STORED[0], dataset), dataset)
    shown = (shown - shown.min()) / np.ptp(shown)
    for photometric, expected in (("MONOCHROME2", shown), ("MONOCHROME1", 1 - shown)):
        (tmp_path / "IM1").write_bytes(written(STORED[0], photometric, **tags))
        images = FileSet(["IM1"], tmp_path)
        pixels = find_format(images, DataSettings(value_range="window")).pixels
        assert np.abs(images.in_format(pixels).load(0)[..., 0] / 65535 - expected).max() < 1e-4
        assert np.abs(decode(tmp_path / "IM1")[..., 0] / 255 - expected).max() < 3e-3
        found = find_format(images, DataSettings())
        assert np.ptp(found.pixels.value_range) == 2 * 599 and "window" in found.notes[0]
    assert is_dicom_file(str(tmp_path / "IM1")) and not is_dicom_file(__file__)


def test_every_frame_is_an_image_with_its_own_rescale(tmp_path):
    groups = [Dataset() for _ in STORED]
    for slope, group in enumerate(groups, 1):
        group.PixelValueTransformationSequence = [Dataset()]
        group.PixelValueTransformationSequence[0].update(
            dict(RescaleSlope=slope, RescaleIntercept=5)
        )
    (tmp_path / "a.dcm").write_bytes(written(STORED, PerFrameFunctionalGroupsSequence=groups))
    frames = in_parts(FileSet(["a.dcm"], tmp_path), None, [])
    assert len(frames) == 3 and frames.path(2).endswith("a.dcm#frame=2")
    assert np.array_equal(frames.bands(2).values[..., 0], 3 * STORED[2] + 5)


def test_no_message_quotes_the_file(capfd, caplog):
    data = written(STORED[0], RescaleSlope="123456", RescaleIntercept=0)
    for damaged in (data.replace(b"123456", b"Secret"), data[:-99]):
        with pytest.raises(UnreadableImage) as caught:
            read_bands(damaged)
        assert "Secret" not in f"{caught.value}{capfd.readouterr()}{caplog.text}"


def test_files_that_pydicom_cannot_decode_are_named():
    for path in sorted(SAMPLES.glob("*.dcm")):
        if pydicoms_own(path) is None:
            with pytest.raises(SelfsupError, match=path.name):
                read_bands(path)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_an_inverse_presentation_inverts_once(photometric):
    bands = read_bands(written(STORED[0], photometric, PresentationLUTShape="INVERSE"))
    assert np.array_equal(bands.values[..., 0], 4095 - STORED[0])


@pytest.mark.parametrize(("value", "limit"), [(0, 50), (599, 500)])
def test_the_whole_padding_range_is_no_data(value, limit):
    tags = dict(PixelPaddingValue=value, PixelPaddingRangeLimit=limit)
    bands = read_bands(written(STORED[0], RescaleSlope=2, RescaleIntercept=-9, **tags))
    padded = np.isin(STORED[0], range(min(value, limit), max(value, limit) + 1))
    assert np.array_equal(missing(bands, bands.values)[..., 0], padded)


@pytest.mark.parametrize("name", ["JPGExtended.dcm", "SC_rgb_jpeg_gdcm.dcm"])
def test_jpeg_of_12_bits_or_without_loss_names_its_decoder(name):
    if pydicoms_own(SAMPLES / name) is not None:
        pytest.skip("a decoder is installed")
    with pytest.raises(SelfsupError, match="pip install pylibjpeg pylibjpeg-libjpeg"):
        read_bands(SAMPLES / name)


def test_frames_that_are_only_claimed_are_not_counted(tmp_path):
    (tmp_path / "a.dcm").write_bytes(written(STORED, NumberOfFrames=2_000_000_000))
    frames = in_parts(FileSet(["a.dcm"], tmp_path), 8, [])
    assert len(frames) == 1
    with pytest.raises(UnreadableImage, match="claims more frames"):
        frames.load(0)
