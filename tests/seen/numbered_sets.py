"""Sets of every kind and container whose images carry their own number in the first pixel."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import selfsup
from tests.data.pictures import encoded, write_tar
from tests.detection_sets import voc_xml, write
from tests.mask_sets import save

SIDE = 32
GROUPED = ("table", "roboflow", "patients")  # in which three numbers in a row belong together


def picture(number):
    pixels = np.random.default_rng(number).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    pixels[0, 0] = number
    return pixels


def numbers_of(images):
    return {int(images.load(index)[0, 0, 0]) for index in range(len(images))}


def label(number):
    return "01"[number // 3 % 2]


def write_set(root, container, splits, rng):
    """Write {split: numbers} under new names, in a new order and format. Returns the source."""
    suffix = rng.choice(["png", "bmp", "tif"])
    for split, numbers in splits.items():
        names = (f"{name}.{suffix}" for name in rng.permutation(1000))
        _WRITERS[container](root, split, dict(zip(names, rng.permutation(numbers).tolist())))
    if container != "pack":
        return root
    selfsup.pack(root, root.with_suffix(".pack"))
    shutil.rmtree(root)
    return root.with_suffix(".pack")


def _folders(root, split, files):
    for name, number in files.items():
        save(root / split / label(number) / name, picture(number))


def _table(root, split, files):
    table = root / "labels.csv"
    rows = [table.read_text() if table.exists() else "path,label,patient,split"]
    for name, number in files.items():
        save(root / "images" / f"{split}{name}", picture(number))
        rows.append(f"images/{split}{name},{label(number)},p{number // 3},{split or 'train'}")
    write(table, "\n".join(rows))


def _tars(root, split, files):
    members = {}
    for name, number in files.items():
        members[f"{name.split('.')[0]}.png"] = encoded(picture(number))
        members[f"{name.split('.')[0]}.cls"] = label(number).encode()
    write_tar(root / f"{split or 'part'}-0.tar", members)


def _parquet(root, split, files):
    rows = [dict(image=encoded(picture(n), "BMP"), label=label(n)) for n in files.values()]
    root.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), root / f"{split or 'part'}-0.parquet")


def _boxes(root, split, files):
    for name, number in files.items():
        save(root / split / name, picture(number))
        xml = voc_xml([(number % 2, (4, 4, 24, 24))], name, (SIDE, SIDE))
        write((root / split / name).with_suffix(".xml"), xml)


def _roboflow(root, split, files):
    _boxes(root, split, {f"{n // 3}_jpg.rf.{name}": n for name, n in files.items()})


def _masks(root, split, files, folder=lambda number: ""):
    for name, number in files.items():
        save(root / split / "images" / folder(number) / name, picture(number))
        mask = (picture(number)[..., 0] > 128).astype(np.uint8)
        save((root / split / "masks" / folder(number) / name).with_suffix(".png"), mask)


def _patients(root, split, files):
    _masks(root, split, files, lambda number: f"patient{number // 3}")


_WRITERS = dict(folders=_folders, pack=_folders, table=_table, tars=_tars, parquet=_parquet)
_WRITERS |= dict(boxes=_boxes, roboflow=_roboflow, masks=_masks, patients=_patients)
