"""Mask files of every encoding are read exactly, or refused with the line that states them."""

import io
import json
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from selfsup.api.check import check
from selfsup.api.evaluate import evaluate
from selfsup.cli.cfg_options import parse_value
from selfsup.data.opening import open_dataset, open_images, supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.deploy.onnx.export import export_onnx
from selfsup.errors import SelfsupError
from selfsup.storage.export import sidecar_path
from tests.mask_sets import save, scene, train_segmenter
from tests.opened_sets import open_masks

PAINT = np.array([(0, 0, 0), (90, 90, 90), (200, 10, 10)], np.uint8)


def store(path, values, **options):
    """A list is saved as pages without metadata, as OpenCV writes them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(values, list):
        with tifffile.TiffWriter(path) as file:
            for page in values:
                file.write(page, metadata=None)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, values, photometric="minisblack", **options)
    elif path.suffix == ".npy":
        np.save(path, values)
    else:
        save(path, values)


def write(root, stored, suffix=".png", image="images/{}.png", mask="masks/{}", count=4, **options):
    """`stored` makes the content of a file from a mask and its number. Returns the masks."""
    scenes = [scene(seed) for seed in range(count)]
    for number, (picture, classes) in enumerate(scenes):
        save(root / image.format(f"s{number}"), picture)
        store(root / (mask.format(f"s{number}") + suffix), stored(classes, number), **options)
    return np.array([classes for _, classes in scenes], int)


def read(source, **keys):
    (images,) = open_masks(str(source), **keys).splits.values()
    return images.classes, np.array([images.masks.mask(row) for row in range(len(images))])


def pasted(error):
    """The value of the line that an error offers, after a shell and the command line."""
    key, _, text = shlex.split(str(error).partition("--cfg-options")[2])[0].partition("=")
    assert key == "data.mask_values"
    return parse_value(text)


def one_hot(mask, bands=3):
    return np.eye(bands, dtype=np.uint8)[mask]


def white(mask, value=255):
    return np.uint8(value) * (mask > 0)


def smoothed(mask):
    return Image.fromarray(white(mask)).filter(ImageFilter.GaussianBlur(0.5))


def indexed(mask, order):
    """With a palette in this order of the classes, as an optimiser leaves it."""
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[mask])
    image.putpalette(PAINT[list(order)].tobytes())
    return image


def with_corner(mask, value):
    mask = mask.astype(np.result_type(mask, np.min_scalar_type(value)))
    mask[-1, -1] = value
    return mask


@pytest.mark.parametrize(
    ("suffix", "stored"),
    [
        (".npy", lambda m, n: m),
        (".npy", lambda m, n: one_hot(m).astype(np.float32)),
        (".tif", lambda m, n: np.stack([m] * 7)),
        (".tif", lambda m, n: list(255 * one_hot(m, 5).transpose(2, 0, 1))),
        (".png", lambda m, n: one_hot(m, 4)),
        (".png", lambda m, n: indexed(m, np.roll([0, 1, 2], n))),
        (".png", lambda m, n: np.dstack([PAINT[m], white(m)])),
        (".png", lambda m, n: indexed(m, [0, 1, 2]) if n else PAINT[m]),
        (".png.png", lambda m, n: m),
    ],
)
def test_every_format_of_images_holds_masks(tmp_path, suffix, stored):
    truth = write(tmp_path, stored, suffix)
    np.testing.assert_array_equal(read(tmp_path)[1], truth)


def test_the_fourth_one_hot_band_is_no_transparency(tmp_path):
    columns = np.tile(np.arange(40) // 10, (32, 1))
    write(tmp_path, lambda m, n: one_hot(columns, 4))
    classes, masks = read(tmp_path)
    assert classes == tuple("0123") and (masks == columns).all()


@pytest.mark.parametrize(("value", "dtype"), [(-1, "i2"), (np.nan, "f4"), (-9999, "f4"), (9, "u1")])
def test_minus_one_and_no_data_are_ignored(tmp_path, value, dtype):
    left, tags = np.arange(40) < 16, [(42113, "s", 0, "9")]

    def stored(mask, number):
        return np.where(left, value, mask.astype(float)).astype(dtype)

    truth = write(tmp_path, stored, ".tif", extratags=tags)
    classes, masks = read(tmp_path)
    assert classes == tuple("012") and (masks == np.where(left, -1, truth)).all()
    assert check(tmp_path)["splits"]["all"]["ignored_pixels"] == 4 * 32 * 16


def test_a_mask_is_not_held_to_the_limit_of_pillow(tmp_path, monkeypatch):
    truth = write(tmp_path, lambda m, n: m)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert (read(tmp_path)[1] == truth).all()


UNCLEAR = {
    "a stray grey": (".png", lambda m, n: with_corner(white(m), 254 * (n == 0)), 2),
    "a stray one": (".png", lambda m, n: with_corner(white(m), int(n == 0)), 2),
    "0/1 and 0/255": (".png", lambda m, n: white(m, 1 if n else 255), 2),
    "smoothed": (".png", lambda m, n: smoothed(m), 2),
    "minus and plus one": (".npy", lambda m, n: np.where(m, 1, -1), 2),
    "black on nothing": (".png", lambda m, n: np.dstack([0 * m] * 3 + [white(m)]), 2),
    "three greys": (".png", lambda m, n: np.array([0, 128, 255], np.uint8)[m], 3),
    "one-hot without background": (".npy", lambda m, n: one_hot(m)[..., 1:], 3),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_unclear_values_are_refused_and_the_offered_line_reads_them(tmp_path, name):
    suffix, stored, count = UNCLEAR[name]
    truth = write(tmp_path, stored, suffix).clip(max=count - 1)
    with pytest.raises(SelfsupError, match=r"data\.mask_values") as refusal:
        read(tmp_path)
    assert str(refusal.value) in check(tmp_path)["problems"]
    classes, masks = read(tmp_path, mask_values=pasted(refusal.value))
    assert len(classes) == count and (masks != truth).sum() <= 1


@pytest.mark.parametrize(("value", "dtype"), [(-100, "i2"), (65535, "u2"), (250, "u1")])
def test_a_value_far_from_the_classes_is_offered_as_ignored(tmp_path, value, dtype):
    left = np.arange(40) < 4
    truth = write(tmp_path, lambda m, n: np.where(left, value, m.astype(dtype)), ".tif")
    with pytest.raises(SelfsupError, match=f"also hold {value}") as refusal:
        read(tmp_path)
    assert (read(tmp_path, mask_values=pasted(refusal.value))[1] == np.where(left, -1, truth)).all()


def test_a_black_and_white_mask_among_numbered_ones_is_not_ignored(tmp_path):
    write(tmp_path, lambda m, n: m if n else white(m))
    with pytest.raises(SelfsupError, match="1 in some files and 255 in others"):
        read(tmp_path)


def test_masks_pair_in_any_case(tmp_path):
    truth = write(tmp_path, lambda m, n: m, image="images/IMG_{}.png", mask="masks/img_{}")
    assert (read(tmp_path)[1] == truth).all()


def test_three_greys_are_classes_if_nothing_is_ignored_or_a_file_says_so(tmp_path):
    truth = write(tmp_path, UNCLEAR["three greys"][1])
    assert "data.ignore_index=None" in check(tmp_path)["problems"][0]
    assert (read(tmp_path, ignore_index=None)[1] == truth).all()
    save(tmp_path / "classes.csv", "value,name\n0,a\n128,b\n255,c")
    assert (read(tmp_path)[1] == truth).all()
    save(tmp_path / "classes.csv", "value,name\n0,a\n128,b\n255,void")
    assert (
        read(tmp_path, mask_values={0: "a", 128: "b", 255: None})[1] == truth % 2 - truth // 2
    ).all()


def test_a_background_that_is_tagged_as_no_data_can_be_stated(tmp_path):
    truth = write(tmp_path, lambda m, n: white(m, 1), ".tif", extratags=[(42113, "s", 0, "0")])
    with pytest.raises(SelfsupError, match="no data") as refusal:
        read(tmp_path)
    assert (read(tmp_path, mask_values=pasted(refusal.value))[1] == (truth > 0)).all()


def test_stated_values_and_pages_survive_a_run_and_its_export(tmp_path):
    for n, (picture, mask) in enumerate(map(scene, range(4))):
        store(tmp_path / f"set/images/{n}.tif", [*picture.transpose(2, 0, 1), mask, mask])
        store(tmp_path / f"set/masks/{n}.png", np.array([7, 0, 255], np.uint8)[mask])
    values = {0: "red", 7: "background", "200..": "blue", -1: None}
    keys = {"data.mask_values": values, "data.pages": "bands"}
    train_segmenter(tmp_path / "set", tmp_path / "run", keys, iters=1)
    for iters, stated in ((2, keys), (3, {})):
        train_segmenter(tmp_path / "set", tmp_path / "run", stated, iters=iters, resume=True)
    saved = json.loads((tmp_path / "run/config.json").read_text())["data"]["mask_values"]
    classes, _ = read(tmp_path / "set", mask_values=saved, pages="bands")
    assert classes == ("red", "background", "blue")
    file = export_onnx(tmp_path / "run", tmp_path / "m.onnx")
    sidecar_path(file).unlink()
    scores = [evaluate(model, tmp_path / "set")["mIoU"] for model in (tmp_path / "run", file)]
    assert scores[1] == pytest.approx(scores[0], abs=0.1)


@pytest.mark.parametrize("values", [[0, 1], {0: "a", "0": "b"}, {"red": "a"}, {0: None}])
def test_malformed_values(tmp_path, values):
    write(tmp_path, lambda m, n: m, count=1)
    with pytest.raises(SelfsupError, match="must give each value"):
        read(tmp_path, mask_values=values)


@pytest.mark.parametrize("top", ["", "Classes\n", "My classes, May\n\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line", ["{name}", "{n} {name}", "{n};{name}", "{name}\t{n}", "{n}|{name}"]
)
def test_a_class_file_is_never_misread(tmp_path, top, encoding, line):
    truth, names = write(tmp_path, lambda m, n: m, count=1), ("background", "red", "blüe")
    text = top + "\r\n".join(line.format(n=n, name=name) for n, name in enumerate(names))
    (tmp_path / "classes.txt").write_text(text, encoding)
    try:
        classes, masks = read(tmp_path)
    except SelfsupError as refusal:
        assert (line, top[:2]) == ("{name}", "My")
        classes, masks = read(tmp_path, mask_values=pasted(refusal))
    assert classes == names and (masks == truth).all()


@pytest.mark.parametrize(
    ("name", "top", "line"),
    [
        *(
            ("txt", "", line)
            for line in ("{name} {n}", "{n}={name}", "{n}. {name}", "{n} - {name}")
        ),
        ("txt", "", "{name} #{hex}"),
        ("txt", "", "{n}: {name} {rgb}"),
        ("csv", "id,name,color\n", "{n},{name},#000000"),
        ("csv", "name,color\n", "{name},#{hex}"),
        ("csv", "id,name,RGB\n", '{n},{name},"{rgb}"'),
    ],
)
def test_the_values_in_a_class_file_count_and_not_its_order(tmp_path, name, top, line):
    colours, names = np.uint8([(0, 0, 0), (0, 128, 0), (128, 0, 0)]), ("soil", "oak", "red fir")
    truth = write(tmp_path, lambda m, n: colours[m] if "{hex" in line or "{rgb" in line else m)
    lines = (
        line.format(n=n, name=names[n], hex=colours[n].tobytes().hex(), rgb=(*colours[n].tolist(),))
        for n in (0, 2, 1)
    )
    save(tmp_path / f"classes.{name}", top + "\n".join(lines))
    classes, masks = read(tmp_path)
    assert (np.array(classes)[masks] == np.array(names)[truth]).all()


def test_a_list_of_names_may_have_numbers_but_no_title(tmp_path):
    write(tmp_path, lambda m, n: m)
    save(tmp_path / "classes.txt", "grade 0\ngrade 1\ngrade 2")
    assert read(tmp_path)[0] == ("grade 0", "grade 1", "grade 2")
    save(tmp_path / "classes.txt", "Forest survey\nsoil\noak\nfir")
    with pytest.raises(SelfsupError, match="may be a title") as refusal:
        read(tmp_path)
    assert pasted(refusal.value) == {0: "soil", 1: "oak", 2: "fir"}
    save(tmp_path / "classes.txt", "soil, oak, fir")
    with pytest.raises(SelfsupError, match="one name a line"):
        read(tmp_path)


LAYOUTS = [
    ("images/{}.png", "masks/{}"),
    ("train/img/{}.jpg", "train/gt/{}_gt"),
    ("{}.png", "{}_mask"),
    ("a/{}.png", "b/other_{}"),
]
CODES = [(0, 1, 2), (0, 255, 255), (0, 1, 1), (0, 100, 200), (0, 128, 255), (0, 1, 255), (5, 6, 9)]
FORMS = {
    "grey": (".png", lambda v: v),
    "deep": (".png", lambda v: v.astype(np.uint16)),
    "rgb": (".bmp", lambda v: np.dstack([v] * 3)),
    "float": (".tif", lambda v: v.astype(np.float32)),
    "array": (".npy", lambda v: v.astype(np.int64)),
}


@settings(max_examples=50)
@given(
    st.sampled_from(LAYOUTS),
    st.sampled_from(CODES),
    st.sampled_from(list(FORMS)),
    st.sampled_from([None, None, 3, 17, 77, 254]),
    st.booleans(),
)
def test_any_set_is_read_exactly_or_refused(tmp_path_factory, layout, codes, form, stray, named):
    root, (suffix, encode) = tmp_path_factory.mktemp("set"), FORMS[form]
    table = np.array(codes, np.uint8)

    def stored(mask, number):
        return encode(with_corner(table[mask], stray) if stray and not number else table[mask])

    values, source = table[write(root, stored, suffix, *layout)], root
    if layout[0].startswith("a/"):
        rows = (f"a/s{n}.png,b/other_s{n}{suffix}" for n in range(4))
        save(source := root / "set.csv", "\n".join(["image,mask", *rows]))
    distinct = sorted(set(codes))
    if named:
        save(root / "classes.txt", "\n".join(f"c{value}" for value in distinct))
    try:
        classes, masks = read(source)
    except SelfsupError as refusal:
        assert stray or codes not in CODES[:3]
        read(source, mask_values=pasted(refusal))
        stated = {value: f"c{value}" for value in distinct} | {"..": None}
        classes, masks = read(source, mask_values=stated)
    # Each value is one class of its own, and only 255 beside small numbers may be ignored.
    kept = np.ones(values.shape, bool)
    kept[0, -1, -1] = not stray
    meaning = set(zip(values[kept].tolist(), masks[kept].tolist()))
    assert [value for value, _ in sorted(meaning)] == distinct
    assert len({place for _, place in meaning}) == len(distinct)
    assert all(place >= 0 or (value, codes[1]) == (255, 1) for value, place in meaning)
    assert not stray or masks[0, -1, -1] == -1 or classes[masks[0, -1, -1]] == "3"
    assert not named or all(classes[p] == f"c{value}" for value, p in meaning if p >= 0)


@pytest.mark.parametrize("pages", [None, "slices"])
def test_the_slices_of_a_stack_have_their_own_masks_and_one_group(tmp_path, pages):
    scenes = [scene(seed) for seed in range(12)]
    pack = np.array if pages else list  # tifffile leaves the axes of an array unnamed
    for n in range(4):
        store(tmp_path / f"images/{n}.tif", pack([p[..., 0] for p, _ in scenes[3 * n :][:3]]))
        store(tmp_path / f"masks/{n}.tif", pack([m for _, m in scenes[3 * n :][:3]]))
    images = open_masks(tmp_path, pages=pages).splits["all"]
    for row, (picture, mask) in enumerate(scenes):
        assert (images.load(row) == picture[..., :1]).all() and (
            images.masks.mask(row) == mask
        ).all()
    splits = supervised_splits(DataSettings(tmp_path, pages=pages), "masks")
    assert len({path.partition("#")[0] for path in splits.queries.paths()}) == 1
    assert (len(splits.bank), len(open_images(tmp_path, DataSettings(pages=pages)))) == (9, 12)


def test_pages_beside_a_single_mask_must_be_stated_as_bands(tmp_path):
    picture, mask = scene(0)
    store(tmp_path / "images/a.tif", [*picture.transpose(2, 0, 1), mask, mask])
    store(tmp_path / "masks/a.png", mask)
    with pytest.raises(SelfsupError, match=r"data\.pages=bands"):
        read(tmp_path)
    assert (read(tmp_path, pages="bands")[1] == mask).all()
    assert check(tmp_path, pages="bands")["channels"] == 5


def test_one_table_states_labels_masks_splits_and_groups(tmp_path):
    truth = write(tmp_path, lambda m, n: m, image="x/{}.png", mask="y/{}")
    rows = [
        f"x/s{n}.png;{'ab'[n % 2]};y/s{n}.png;{'val' if n == 2 else 'train'};p{n}" for n in range(4)
    ]
    rows[3] = rows[3].replace("y/s3.png", "")
    save(table := tmp_path / "set.csv", "\n".join(["path;label;mask;split;group", *rows]))
    assert open_dataset(table, DataSettings()).classes == ("a", "b")
    for source in (table, tmp_path):
        splits = supervised_splits(DataSettings(source), "masks")
        assert (splits.queries.masks.mask(0) == truth[2]).all() and len(splits.bank) == 2
        assert len(set(splits.train.groups)) == 3
        assert splits.train.unannotated().paths() == [str(tmp_path / "x/s3.png")]


def test_a_list_of_images_and_masks_is_not_taken_for_classes(tmp_path):
    truth = write(tmp_path, lambda m, n: m, image="x/{}.png", mask="y/{}")
    rows = "".join(f"x/s{n}.png,y/s{n}.png\n" for n in range(4))
    save(table := tmp_path / "pairs.csv", "image,label\n" + rows)
    assert "data.columns=dict(mask=1)" in " ".join(check(table)["problems"])
    assert (read(table, columns=dict(mask=1))[1] == truth).all()


@pytest.mark.parametrize(("title", "suffix"), [("mask", ""), ("GT", ".png")])
def test_a_column_of_masks_in_other_spellings(tmp_path, title, suffix):
    truth = write(tmp_path, lambda m, n: m, image="x/{}.png", mask="y/{}")
    rows = "".join(f"x/s{n}{suffix},y/s{n}{suffix}\n" for n in range(4))
    save(table := tmp_path / "set.csv", f"path,{title}\n{rows}")
    assert (read(table)[1] == truth).all()


def test_a_parquet_column_of_masks(tmp_path):
    def cell(values):
        Image.fromarray(values).save(file := io.BytesIO(), "PNG")
        return dict(bytes=file.getvalue(), path=None)

    pictures, masks = zip(*map(scene, range(3)))
    columns = dict(image=list(map(cell, pictures)), label=[*map(cell, masks[:2]), None])
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    images = open_masks(tmp_path / "a.parquet").splits["all"]
    assert (images.masks.mask(1) == masks[1]).all() and (images.load(1) == pictures[1]).all()
    assert len(images.unannotated()) == 1 and check(tmp_path / "a.parquet")["problems"] == []


def test_matlab_masks_are_named_as_the_cause(tmp_path):
    for n in range(3):
        save(tmp_path / f"images/s{n}.png", scene(n)[0])
        save(tmp_path / f"groundTruth/s{n}.mat", "MATLAB 5.0 MAT-file")
    with pytest.raises(SelfsupError, match=r"\.mat masks are not read"):
        read(tmp_path)


def test_images_without_a_mask_can_be_all_background(tmp_path):
    write(tmp_path, lambda m, n: m)
    (tmp_path / "masks/s0.png").unlink()
    assert not read(tmp_path, missing_annotations="empty")[1][0].any()


def test_cityscapes_is_scored_on_its_fine_masks(tmp_path):
    for split, kinds in dict(train="Fine Coarse", val="Fine Coarse", train_extra="Coarse").items():
        save(tmp_path / f"leftImg8bit/{split}/ulm/{split}_leftImg8bit.png", scene(len(split))[0])
        for kind in kinds.split():
            mask = np.full((32, 40), 7 if kind == "Fine" else 26, np.uint8)
            save(tmp_path / f"gt{kind}/{split}/ulm/{split}_gt{kind}_labelIds.png", mask)
    splits = supervised_splits(DataSettings(tmp_path), "masks")
    assert splits.queries.classes[splits.queries.masks.mask(0).max()] == "road"
    assert len(splits.train.unannotated()) == 1
