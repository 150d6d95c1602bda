import json

import numpy as np
import pytest
from pycocotools import mask as reference_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import stats

from selfsup.api.evaluate import score
from selfsup.cli.main import main
from selfsup.data.targets.detections import read_results
from selfsup.errors import SelfsupError
from selfsup.evaluation.significance import difference_margin, verdict
from selfsup.registry import EVALUATORS
from selfsup.tasks.detection.scores import score_detections
from tests.detection_sets import coco_content, scenes, voc_xml, write
from tests.opened_sets import open_detection

NAMES = [
    "mAP",
    "mAP_50",
    "mAP_75",
    "mAP_s",
    "mAP_m",
    "mAP_l",
    "AR_1",
    "AR_10",
    "AR_100",
    "AR_s",
    "AR_m",
    "AR_l",
]
SIDE = 200


def scored(folder, truth, predictions, **options):
    if isinstance(truth, dict):
        truth = write(folder / "truth.json", json.dumps(truth))
    return score(truth, write(folder / "found.json", json.dumps(predictions)), **options)


def diamond(x, y, w, h):
    return [[x + w / 2, y, x + w, y + h / 2, x + w / 2, y + h, x, y + h / 2]]


def encoded(polygons):
    code = reference_mask.merge(reference_mask.frPyObjects(polygons, SIDE, SIDE))
    return {"size": code["size"], "counts": code["counts"].decode()}


def random_case(seed):
    """With crowds, tied scores, all three sizes, empty images and a class that never occurs."""
    generator = np.random.default_rng(seed)
    ids = generator.permutation(500)[:12].tolist()
    annotations, predictions = [], []
    for image_id in ids[1:]:
        for _ in range(generator.integers(0, 9)):
            box = np.r_[generator.uniform(0, 50, 2), generator.uniform(8, 150, 2)].round(2)
            category, crowd = int(generator.choice([0, 3, 7])), int(generator.random() < 0.1)
            outline = diamond(*box.tolist())
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=image_id,
                    category_id=category,
                    bbox=box.tolist(),
                    area=float(box[2] * box[3] / generator.choice([1, 2])),
                    iscrowd=crowd,
                    segmentation=encoded(outline) if crowd else outline,
                )
            )
            for _ in range(generator.integers(0, 4)):
                near = np.abs(box + generator.normal(0, 0.06 * box[2:].min(), 4)).round(1).tolist()
                wrong = generator.random(2) < 0.1
                predictions.append(
                    dict(
                        image_id=ids[0] if wrong[0] else image_id,
                        category_id=9 if wrong[1] else category,
                        bbox=near,
                        score=round(generator.random(), 1),
                        segmentation=encoded(diamond(*near)),
                    )
                )
    predictions += [{**predictions[0], "score": i / 200} for i in range(120)]  # past the limit
    truth = dict(
        info={},
        images=[dict(id=i, file_name=f"{i}.jpg", width=SIDE, height=SIDE) for i in ids],
        annotations=annotations,
        categories=[dict(id=i, name=f"c{i}") for i in (7, 0, 3, 9)],
    )
    return truth, predictions


@pytest.mark.parametrize("seed", range(6))
def test_all_twelve_numbers_equal_pycocotools(seed, tmp_path):
    content, predictions = random_case(seed)
    if seed % 3 == 2:  # COCO's own format for masks has no boxes
        predictions = [{k: v for k, v in row.items() if k != "bbox"} for row in predictions]
    ours = scored(tmp_path, content, predictions)
    for kind in ("bbox", "segm"):
        truth = COCO(tmp_path / "truth.json")
        theirs = COCOeval(truth, truth.loadRes(str(tmp_path / "found.json")), kind)
        theirs.evaluate()
        theirs.accumulate()
        theirs.summarize()
        assert 0.02 < theirs.stats[0] < 0.9
        np.testing.assert_allclose([ours[f"{kind}_{n}"] for n in NAMES], theirs.stats, atol=1e-12)
        own = theirs.eval["precision"][:, :, 1, 0, -1].mean()
        assert ours.per_class[kind]["c3"].scores["AP"] == pytest.approx(own)


def test_an_images_effect_on_map_is_near_what_leaving_it_out_does(tmp_path):
    content, predictions = random_case(0)
    for seed in range(1, 4):
        more, found = random_case(seed)
        for row in (*more["annotations"], *found):
            row["image_id"] += 1000 * seed
        content["images"] += [{**row, "id": row["id"] + 1000 * seed} for row in more["images"]]
        content["annotations"] += [{**r, "id": r["id"] + 1000 * seed} for r in more["annotations"]]
        predictions += found
    predictions = [{k: v for k, v in row.items() if k != "segmentation"} for row in predictions]
    truth = open_detection(write(tmp_path / "truth.json", json.dumps(content)), "all")
    found = read_results(write(tmp_path / "found.json", json.dumps(predictions)), truth)
    whole, every = score_detections(truth, found, ["coco", "voc"]), range(len(truth))
    kept = ([n for n in every if n != gone] for gone in every)
    parts = [
        score_detections(truth.subset(k), [found[n] for n in k], ["coco", "voc"]) for k in kept
    ]
    for key in ("bbox_mAP", "bbox_mAP_50", "bbox_mAP_75", "voc_mAP"):
        expected, ours = whole[key] - np.array([p[key] for p in parts]), whole.outcomes[key].effects
        assert np.corrcoef(ours, expected)[0, 1] > 0.9
        assert ours.std() == pytest.approx(expected.std(), rel=0.25)
        assert 0 < whole[f"{key}_low"] < whole[key] < whole[f"{key}_high"] < 1


def perfect(truth):
    keys = ("image_id", "category_id", "bbox", "segmentation")
    return [{**{key: a[key] for key in keys}, "score": 0.9} for a in truth["annotations"]]


@pytest.mark.parametrize("rename", [int, lambda i: f"image-{i}", lambda i: 2**70 - i])
def test_perfect_predictions_score_one_whatever_the_ids(rename, tmp_path):
    truth = coco_content(scenes(3))  # no info, area or iscrowd
    for image in truth["images"]:
        image["id"] = rename(image["id"])
    for annotation in truth["annotations"]:
        annotation.update(id=0, image_id=rename(annotation["image_id"]))
    scores = scored(tmp_path, truth, perfect(truth), metrics=["coco", "voc"])
    for key in ("bbox_mAP", "bbox_mAP_s", "segm_mAP", "voc_mAP", "voc_mAP_11point"):
        assert scores[key] == pytest.approx(1)
    assert scores["bbox_mAP_l"] == -1


def test_no_predictions_score_zero(tmp_path):
    scores = scored(tmp_path, coco_content(scenes(2)), [], metrics=["coco", "voc"])
    assert [scores[key] for key in ("bbox_mAP", "bbox_AR_100", "voc_mAP")] == [0, 0, 0]


def test_images_without_boxes_count(tmp_path):
    truth = coco_content([[(0, (5, 5, 25, 25))], []])
    (hit,) = perfect(truth)
    found = [hit, {**hit, "image_id": 10, "score": 1}]
    scores = scored(tmp_path, truth, found, metrics=["coco", "voc"])
    assert scores["bbox_mAP"] == pytest.approx(0.5) and scores["voc_mAP"] == 0.5


def test_only_crowd_boxes_cannot_be_scored(tmp_path):
    truth = coco_content(scenes(2))
    for annotation in truth["annotations"]:
        annotation["iscrowd"] = True
    with pytest.raises(SelfsupError, match="2 images, 0 ordinary boxes, 4 crowd"):
        scored(tmp_path, truth, [])


def test_max_detections_can_be_raised(tmp_path):
    cells = [(0, (4 * x, 4 * y, 4 * x + 3, 4 * y + 3)) for x in range(15) for y in range(10)]
    truth = coco_content([cells])
    assert scored(tmp_path, truth, perfect(truth))["bbox_AR_100"] == pytest.approx(100 / 150)
    raised = scored(
        tmp_path, truth, perfect(truth), metrics=dict(type="CocoMAP", max_detections=200)
    )
    assert raised["bbox_mAP"] == raised["bbox_AR_200"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(image_id=5), r"predictions\[0\]: image_id 5"),
        (dict(category_id=1), "categories that"),
        (dict(score=float("nan")), "finite"),
        (dict(file_name="other.png"), "images that"),
    ],
)
def test_predictions_that_do_not_fit(change, message, tmp_path):
    truth = coco_content(scenes(1))
    with pytest.raises(SelfsupError, match=message):
        scored(tmp_path, truth, [{**row, **change} for row in perfect(truth)])


def test_predictions_under_a_key_are_refused(tmp_path):
    truth = coco_content(scenes(1))
    with pytest.raises(SelfsupError, match="such as 'annotations', save it on its own"):
        scored(tmp_path, truth, {"annotations": perfect(truth)})


def voc_scores(folder, xml, boxes):
    write(folder / "set/a.xml", xml)
    found = [
        dict(image_id="a", category_id=1, bbox=[x1, y1, x2 - x1, y2 - y1], score=1 - rank / 10)
        for rank, (x1, y1, x2, y2) in enumerate(boxes)
    ]
    return scored(folder, folder / "set", found)


def test_voc_by_hand(tmp_path):
    a, b, c, unfound = ((x, 1, x + 9, 10) for x in (1, 15, 30, 45))
    xml = voc_xml([(0, box) for box in (a, b, c, unfound)])
    # Hit, duplicate, miss, hit, hit: precision 1 up to recall 1/4, then 3/5 up to 3/4.
    scores = voc_scores(tmp_path, xml, [a, a, (1, 30, 9, 40), b, c])
    assert scores["voc_mAP"] == pytest.approx(1 / 4 + 2 / 4 * 3 / 5)
    assert scores["voc_mAP_11point"] == pytest.approx((3 * 1 + 5 * 3 / 5) / 11)


def test_voc_counts_pixels_inclusively_and_coco_does_not(tmp_path):
    scores = voc_scores(tmp_path, voc_xml([(0, (1, 1, 10, 10))]), [(1, 1, 10, 5)])
    assert (scores["voc_mAP"], scores["bbox_mAP_50"]) == (1, 0)  # 50/100, against 36/81


def test_voc_does_not_fall_back_to_the_second_best_box(tmp_path):
    first, second = (10, 10, 30, 30), (12, 10, 32, 30)
    scores = voc_scores(tmp_path, voc_xml([(0, first), (0, second)]), [first, first])
    assert scores["voc_mAP"] == 0.5 and scores["bbox_mAP_50"] == pytest.approx(1)


def test_difficult_is_neither_a_miss_nor_a_false_positive(tmp_path):
    hard, plain = (30, 10, 60, 40), (1.5, 1, 20.7, 20)
    xml = voc_xml([(0, hard), (0, plain)]).replace("</name>", "</name><difficult>1</difficult>", 1)
    for boxes, expected in (([plain], 1), ([hard, plain], 1), ([(32, 12, 36, 16), plain], 0.5)):
        scores = voc_scores(tmp_path, xml, boxes)
        assert [scores["voc_mAP"], scores["bbox_mAP"]] == pytest.approx([expected] * 2)


def test_score_command_with_a_registered_metric(tmp_path, capsys):
    def found_per_image(results):
        return {"found_per_image": sum(map(len, results.detections)) / len(results.truth)}

    found_per_image.task = "detections"
    EVALUATORS.register_module(module=found_per_image, force=True)
    truth = coco_content(scenes(3))
    scored(tmp_path, truth, perfect(truth))
    words = ["score", tmp_path / "truth.json", tmp_path / "found.json", "--plots", tmp_path]
    words += ["--json", tmp_path / "s.json", "--metric", "voc", "--metric", "found_per_image"]
    try:
        assert main(list(map(str, words))) == 0
    finally:
        del EVALUATORS.module_dict["found_per_image"]
    expected = {"voc_mAP": 1, "voc_mAP_11point": 1, "found_per_image": 2}
    assert json.loads((tmp_path / "s.json").read_text()).items() > expected.items()
    assert ["red", "3", "1.000", "1.000"] in map(str.split, capsys.readouterr().out.splitlines())
    assert (tmp_path / "precision_recall_voc.png").read_bytes().startswith(b"\x89PNG")


def test_the_margin_is_welchs():
    first, second = [0.50, 0.53, 0.49], [0.44, 0.45, 0.47, 0.41]
    interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    margin = difference_margin(first, second)
    assert margin == pytest.approx((interval.high - interval.low) / 2)
    assert [verdict(d, margin) for d in (0.2, 0.01, -0.2)] == ["better", "within noise", "worse"]
    assert "unknown" in verdict(0.2, difference_margin([0.5], [0.3]))
