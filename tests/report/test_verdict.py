import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfsup.engine.validation.gain import Start
from selfsup.evaluation.outcomes import accuracy, with_intervals
from selfsup.reports.content import RunContent
from selfsup.reports.page import fragment, render
from selfsup.reports.verdict import judge, verdict_of
from tests.tiny import train_tiny, write_classes


def scored(answers, groups=None, **config):
    """A run as the hook logs it, from each validation's right and wrong answers."""
    outcomes = [accuracy(right, groups) for right in answers]
    start, rows = Start.of("knn_top1", outcomes[0]), []
    for n, own in enumerate(outcomes):
        scores = {
            **with_intervals({"knn_top1": own}),
            **(start.gain({"knn_top1": own}) if n else {}),
        }
        rows.append({"epoch": n, "iter": 7 * n, **{f"val/{k}": v for k, v in scores.items()}})
    return RunContent("run", rows, config)


def right(*counts, of=200):
    return [np.arange(of) < count for count in counts]


def run(values, key="knn_top1", summary=None, **last):
    rows = [{"epoch": n, "iter": 7 * n, f"val/{key}": value} for n, value in enumerate(values)]
    for name, value in last.items():
        rows[-1][f"val/{name}"] = value
    return RunContent("run", rows, summary=summary or {})


@pytest.mark.parametrize(
    ("content", "outcome", "words"),
    [
        (scored(right(60, 80, 100, 140, 180)), "better", "longer run may gain"),
        (scored(right(140, 150)), "better", "rose from 70% to 75% on 200 labels"),
        (scored(right(140, 150)), "better", "5 points (95% interval: 1.8 to 8.2)"),
        (scored(right(150, 140)), "worse", "5 points (95% interval: 1.8 to 8.2)"),
        (scored(right(60, 180, 100)), "better", "Use best.pth"),
        (scored(right(140, 180, 141)), "cannot tell", "Use best.pth"),
        (scored(right(140, 144, 141)), "cannot tell", "is partly luck"),
        (scored(right(4, 5, 4, of=5)), "cannot tell", "stayed at 80%, but 5 labels are too few"),
        (scored(right(7000, 7002, of=10_000)), "cannot tell", "Any real change is under 2 points"),
        (scored(right(140, 118), weights="timm:x"), "worse", "Keep the weights that you started"),
        (scored(right(140, 118)), "worse", "Train longer"),
        (scored(right(140, 118), weights="random:convnet"), "worse", "Train longer"),
        (scored(right(140, 141), np.arange(200) // 5), "cannot tell", "Any real change is under 2"),
        (scored(right(20, 180), np.zeros(200)), "cannot tell", "may be chance"),
        (run([30, 40, 41], spread=1e-5), "worse", "Collapsed"),
        (run([30, 40, None], rankme=None), "worse", "Collapsed"),
        (run([9, 20, 1.0], "rankme"), "worse", "Collapsed"),
        (run([9, 20, 40, 80], "rankme"), "cannot tell", "selfsup select"),
        (
            run([3, 2, 1], "a/e", {"monitor": "a/e", "rule": "min"}),
            "cannot tell",
            "no confidence interval",
        ),
        (
            run([9, 20], "rankme", {"monitor": "rankme"}, knn_top1=50),
            "cannot tell",
            "Nearest-neighbour accuracy is",
        ),
        (run([10.1, 90.3], "head0_top1"), "better", "selfsup transfer"),
        (
            run([7, 7], "head0_top1", probe_top1=7, selftrain_top1=5, probe_kept=1),
            "cannot tell",
            "is kept",
        ),
        (scored(right(1, 0, of=2)), "cannot tell", "fell from 50% to 0%"),
        (run([30]), "cannot tell", "No verdict"),
        # Release 0.1 logged bare accuracies.
        (run([80.0, 100.0, 80.0]), "cannot tell", "Compare this run with its initial.pth"),
        (run([67.7, 63.25, 56.65]), "worse", "to 56.6%. The change"),
        (
            run([100 * 50 / 173, 100 * 99 / 173], class_top1_spread=0),
            "better",
            "to 57.2%. The change",
        ),
    ],
)
def test_verdicts(content, outcome, words):
    verdict = judge(content)
    assert verdict.outcome == outcome and words in str(verdict)
    assert ("better" in str(verdict).lower()) == (outcome == "better")


def test_a_doubtful_gain_is_told_in_two_plain_sentences():
    before, after = np.arange(100) < 77, (np.arange(100) >= 4) & (np.arange(100) < 86)
    verdict = judge(scored([before, after]))
    assert verdict.explanation == (
        "Nearest-neighbour accuracy rose from 77% to 82%, but 100 labels are too few "
        f"to be sure. About {verdict.labels_needed} would settle it."
    )


def test_a_gain_counts_groups_and_its_interval_stays_on_the_scale():
    assert judge(scored(right(140, 141), np.arange(200) // 5)).gain.units == 40
    assert "40 labelled groups" in str(judge(scored(right(140, 146), np.arange(200) // 5)))
    gain = judge(scored(right(1, 0, of=2))).gain
    assert (gain.low, gain.high) == (-100, 100)


@pytest.mark.parametrize(("images", "size"), [(30, 1), (300, 1), (300, 15)])
def test_weights_of_unchanged_quality_are_rarely_called_better(images, size):
    rng, groups = np.random.default_rng(0), np.arange(images) // size
    claims = 0
    for _ in range(200):
        luck = rng.normal(size=images) + rng.normal(size=(6, images))[:, groups]
        verdict = judge(scored(luck < 1, groups if size > 1 else None))
        claims += verdict.outcome == "better" or verdict.use_best
    assert claims <= 10


def test_the_labels_asked_for_do_tell():
    rng = np.random.default_rng(0)

    def draw(images):  # 8% of the images turn right, and 4% wrong
        luck = rng.random(images)
        return judge(scored([(luck < 0.04) | (luck > 0.4), luck > 0.32]))

    needed = judge(scored([np.arange(100) < 64, (np.arange(100) >= 4) & (np.arange(100) < 72)]))
    assert (
        0.7 < np.mean([draw(needed.labels_needed).outcome == "better" for _ in range(100)]) < 0.95
    )


def test_fifty_labels_are_all_used_and_drawn_with_a_band(tmp_path):
    run = train_tiny(write_classes(tmp_path / "data", [25, 25]), tmp_path / "run")
    verdict = verdict_of(run)
    assert (verdict.monitor, verdict.gain.units) == ("knn_loo_top1", 50)
    assert verdict.last == run.scores["knn_loo_top1"]
    shown = fragment(run)
    assert verdict.headline in shown and 'class="band"' in shown
    assert ":root" not in shown and "<html" not in shown


def test_runs_on_different_data_share_no_table():
    sources = [dict(source="a"), dict(source="b", val_source="a"), dict(source="a", holdout=0.5)]
    runs = [scored(right(60, 80), data=data) for data in sources]
    assert "different data" not in render(runs[:2])
    page = render(runs)
    assert "different data" in page and page.count("<th>Verdict") == 2


def test_training_points_lie_inside_their_epoch():
    rows = [{"epoch": 1, "iter": n, "train/loss": 1} for n in (5, 10)]
    content = RunContent("run", [*rows, {"epoch": 2, "iter": 15, "train/loss": 1}])
    assert [point.epoch for point in content.series("train/loss")] == [0.5, 1, 1.5]


@given(st.lists(st.none() | st.floats(width=32), max_size=6), st.sampled_from([1, 150]))
def test_any_curve_can_be_drawn(values, repeats):
    page = render([run(values * repeats)])
    assert judge(run(values * repeats)).headline in page
    assert "nan%" not in page and ",nan" not in page and "inf%" not in page
