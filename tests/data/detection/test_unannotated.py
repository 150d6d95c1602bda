"""Images of a set of boxes or masks that have no annotation."""

from pathlib import Path

import pytest

from selfsup.api.check import check
from selfsup.data.opening import open_splits, supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.errors import SelfsupError
from tests.release import layouts


def voc(annotated):
    layouts.write_voc("Annotations", "JPEGImages", annotated)
    layouts.pictures("JPEGImages", range(12), ".jpg")
    layouts.write_lines("ImageSets/Main/train.txt", range(12))


def yolo(annotated):
    layouts.write_yolo("labels", "images", annotated)
    layouts.pictures("images", range(12))


def coco(annotated):
    layouts.write_coco("train.json", "images", annotated)
    layouts.write_coco("test.json", "images", [14])
    layouts.pictures("images", range(12))


def masks(annotated):
    layouts.pictures("images", range(12))
    for n in annotated:
        layouts.picture_and_mask(f"images/{n}.png", f"masks/{n}.png", n)


def parts(targets="boxes", **keys):
    train = supervised_splits(DataSettings(source=".", holdout=0, **keys), targets).train
    sides = train.annotated(), train.unannotated()
    return [sorted(int(Path(path).stem) for path in side.paths()) for side in sides]


@pytest.mark.parametrize("layout", [voc, yolo])
def test_most_files_missing_must_be_explained(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layout(range(3))
    with pytest.raises(SelfsupError, match=r"75% .*data\.missing_annotations=unlabelled"):
        parts()
    assert "missing_annotations" in check(".")["problems"][0]
    assert len(open_splits(DataSettings(source=".", holdout=0)).train) == 12
    assert parts(missing_annotations="unlabelled") == [[0, 1, 2], list(range(3, 12))]
    assert parts(missing_annotations="empty") == [list(range(12)), []]


@pytest.mark.parametrize("layout", [voc, yolo, coco, masks])
def test_a_missing_file_is_an_empty_image_only_in_yolo(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layout(range(10))
    expected = [list(range(12)), []] if layout is yolo else [list(range(10)), [10, 11]]
    assert parts("masks" if layout is masks else "boxes") == expected
