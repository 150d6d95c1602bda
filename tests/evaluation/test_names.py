import pytest

from selfsup.evaluation import names


@pytest.mark.parametrize(
    ("key", "words", "unit"),
    [
        ("val/knn_top1", "nearest-neighbour accuracy", "%"),
        ("val/pets/knn_top1_k200", "pets: nearest-neighbour accuracy with 200 neighbours", "%"),
        ("head0_top1", "accuracy", "%"),
        ("head2_top5", "top-5 accuracy of head 2", "%"),
        ("bbox_mAP_50", "box mAP at IoU 0.50", ""),
        ("bbox_AP_red_s", "box AP of red_s", ""),
        ("rankme", "effective rank", ""),
        ("val/pets/margin_std", "pets/margin_std", ""),
    ],
)
def test_keys_have_words_and_units(key, words, unit):
    assert (names.in_words(key), names.unit(key)) == (words, unit)


def test_every_score_that_can_judge_a_run_has_words_of_its_own():
    keys = {*names.LABELLED, *names.LABEL_FREE} - {"head0_balanced"}  # "balanced_accuracy" of a run
    assert len({names.in_words(key) for key in keys} - set(keys)) == len(keys)


def test_the_key_stands_beside_the_words_unless_it_is_all_there_is():
    assert names.with_key("val/mIoU") == "mean IoU (mIoU)"
    assert names.with_key("val/margin") == "margin"


def test_interval_ends_and_a_full_top_5_are_not_printed():
    scores = dict(knn_top1=100, knn_top1_low=90, knn_top5=100, knn_top5_low=90, linear_top5=99)
    assert names.printed_keys(scores | {"class_top1_cat": 1, "my_images": 3}) == [
        "knn_top1",
        "linear_top5",
        "class_top1_cat",
        "my_images",
    ]
    assert names.printed_keys({"val/knn_top1": 80, "val/knn_top5": 80}) == ["val/knn_top1"]
    assert names.main_keys(scores | {"class_top1_cat": 1}) == ["knn_top1", "linear_top5"]
