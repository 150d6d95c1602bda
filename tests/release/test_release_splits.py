"""A resumed run of release 4495d5f keeps its own splits, in every documented layout.

Images are compared in order, because a run draws its batches by index.
"""

import json

import pytest

from selfsup.data.opening import images_to_learn, open_splits, supervised_splits
from selfsup.data.settings import DataSettings
from selfsup.storage.seen import EarlierRun, Seen
from tests.release import layouts
from tests.release.installing import install, run_program


def chosen_today(model, data):
    """The only place that knows today's internals. splits_4495d5f.py asks the release the same."""
    if model == "pretraining":
        splits = open_splits(data)
        return {part: paths(getattr(splits, part)) for part in ("train", "bank", "queries")}
    targets = dict(classifier="labels", detector="boxes", segmenter="masks")[model]
    train, val = images_to_learn(data, targets)[0], supervised_splits(data, targets).queries
    return dict(train=train.paths(), val=val.paths())


def paths(images):
    return None if images is None else images.paths()


def sets(*sources, **keys):
    """Keys of `data` for each source."""
    return [dict(source=source, **keys) for source in sources]


def arranged(kind):
    return [f"{kind}_{arrangement}" for arrangement in layouts.SPLITS]


BY_PATIENT = dict(group="patient")
PACKS = {
    "classes.pack": dict(source="classes"),
    "train_test.pack": dict(source="classes_train_test"),
    "groups.pack": dict(source="groups.csv", columns=BY_PATIENT),
    "flags.pack": dict(source="flags.csv"),
    "tiles.pack": dict(source="scenes", tile=16),
    "coco.pack": dict(source="coco"),
    "masks.pack": dict(source="masks"),
}
UNLABELLED = [
    *sets("flat", "flat_train_val", "patients", "paths.txt", "unlabelled.tar"),
    *sets("coco.pack", "masks.pack"),
    *sets("flat", tile=8),
    *sets("flat", "classes", "coco", "masks", val_source="flat_train_val"),
    *sets("flat", "classes", val_source="coco"),
    *sets("flat", "classes", val_source="masks"),
    *sets("flat", "masks", val_source="coco_train_val"),
    *sets("flat", "coco", val_source="masks_train_val"),
    *sets("coco/images", val_source="coco"),
    *sets("masks/images", val_source="masks"),
]
LABELS = [
    *sets("classes", *arranged("classes"), "classes_train_valid", "splits_in_classes"),
    *sets("unlabelled_test", "unlabelled_extra", "labels_only_in_val", "class_patient"),
    *sets("patient_class", columns=dict(label="..", group="../..")),
    *sets("class_patient", columns=dict(label="../..", group="..")),
    *sets("list.txt", "table.csv", "partly.csv", "rows.jsonl", "split_val.csv", "split_test.csv"),
    *sets("flags.csv", "tags.csv", "kaggle", "split_lists", "imagefolder"),
    *sets("groups.csv", "partly_groups.csv", "one.parquet", columns=BY_PATIENT),
    *sets("flags_groups.csv", columns=dict(label=list(layouts.CLASSES), group="patient")),
    *sets("folds.csv", columns=dict(split="fold", val=0)),
    *sets("tars", "tars/part-{0..1}.tar", "tars_train_val", "one.parquet", "parquet_train_test"),
    *sets("classes.pack", "train_test.pack", "groups.pack", "flags.pack", "tiles.pack"),
    *sets("videos", "digits"),
    *sets("videos", frame_interval=0.5),
    *sets("scenes", tile=16),
    *sets("flat", "classes", "classes_train_val", "other_classes", val_source="classes_other"),
    *sets("flat", "classes", val_source="classes_train_val"),
    *sets("classes", val_source="classes_train_test"),
    *sets("classes", "coco", "coco_train_val", "masks", "masks_train_val", val_source="classes"),
    *sets("pool", "table.csv", val_source="few.csv"),
    *sets("pool", val_source="groups.csv", columns=BY_PATIENT),
]
BOXES = [
    *sets("voc", *arranged("voc"), "voc_roboflow", "voc_overlap"),
    *sets("yolo", *arranged("yolo"), "yolo_train_val/data.yaml", "yolo_val_is_train"),
    *sets("labelme", "labelme_train_val", "cvat", "cvat_train_val"),
    *sets("box_table", "box_table/_annotations.csv", "box_table_split", "box_table_roboflow"),
    *sets("box_table_groups", columns=BY_PATIENT),
    *sets("voc", "yolo_train_val", val_source="coco_other"),
    *sets("coco", val_source="voc_train_test"),
    *sets("voc", tile=8),
]
POLYGONS = [
    *sets("coco", "coco/result.json", *arranged("coco"), "coco_roboflow", "yolo_polygons"),
    *sets("coco", "coco_train_val", val_source="coco_other"),
    *sets("coco", val_source="coco_train_val"),
    *sets("coco", val_source="coco"),
    *sets("coco_files/whole.json", val_source="coco_files/part.json"),
]
MASKS = [
    *sets("masks", *arranged("masks"), "masks_partly", "masks_patients", "masks_splits_below"),
    *sets("masks_suffix", "masks_suffix_train_val", "masks_voc", "masks_voc_train_only"),
    *sets(dict(type="MaskFolders", images="masks_stated/a", masks="masks_stated/b")),
    *sets("masks", "masks_train_val", "coco", val_source="masks_other"),
    *sets("masks", val_source="masks_train_test"),
    *sets("masks", val_source="masks"),
    *sets("masks", val_source="coco_other"),
    *sets("masks", tile=8),
]
SETS_OF_MODEL = {
    "pretraining": UNLABELLED + LABELS + BOXES + POLYGONS + MASKS,
    "classifier": LABELS,
    "detector": BOXES + POLYGONS,
    "segmenter": POLYGONS + MASKS,
}


def variations(model):
    """The defaults, another hold-out, and for a model that learns from labels a share of them."""
    shares = [] if model == "pretraining" else [dict(label_fraction=0.4, split_seed=1)]
    return [{}, dict(split_seed=3, holdout=0.3), *shares]


def title(model, keys):
    return "-".join([model, *(f"{key}={value}" for key, value in keys.items())]).replace(" ", "")


CASES = {title(model, keys): (model, keys) for model, own in SETS_OF_MODEL.items() for keys in own}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of layouts, and the release's answer to each question."""
    folder = tmp_path_factory.mktemp("layouts")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        layouts.write_all()
    questions = {
        title(model, keys | more): (model, keys | more)
        for model, keys in CASES.values()
        for more in variations(model)
    }
    (folder / "questions.json").write_text(json.dumps(dict(packs=PACKS, questions=questions)))
    release = install("4495d5f", tmp_path_factory.mktemp("release"))
    run_program("splits_4495d5f.py", release, folder)
    return folder, json.loads((folder / "answers.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_the_same_images_are_chosen_in_the_same_order(released, monkeypatch, case):
    (folder, answers), (model, keys) = released, CASES[case]
    monkeypatch.chdir(folder)
    for more in variations(model):
        expected = answers[title(model, keys | more)]
        assert expected.get("train"), expected
        earlier = EarlierRun(keys | more, None, supervised=model != "pretraining")
        resumed = DataSettings(**keys | more, seen=Seen(earlier=earlier, resumed=True))
        assert chosen_today(model, resumed) == expected, more
