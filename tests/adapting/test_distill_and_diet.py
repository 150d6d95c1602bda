import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import rel_entr, softmax
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

import selfsup
from selfsup.methods import distill
from selfsup.methods.distill_teacher import FrozenTeacher, TeacherFeatures
from tests.processes import on_processes
from tests.tiny import BACKBONE, assert_same_state, last_checkpoint, train_tiny


def distilled(data, folder, options=None, **arguments):
    options = {"custom_hooks": [], "model.teacher_size": 16, **(options or {})}
    arguments = {"teacher": "random:convnet", "iters": 7, **arguments}
    return train_tiny(data, folder, "distill", options, **arguments)


def test_the_similarity_loss_is_the_kl_divergence():
    predicted, targets, anchors = np.random.default_rng(0).normal(size=(3, 9, 5))
    anchors = normalize(anchors)
    student, teacher = (softmax(normalize(x) @ anchors.T / 0.1, 1) for x in (predicted, targets))
    found = distill.similarity_loss(*map(torch.tensor, (predicted, targets, anchors)), 0.1)
    assert float(found) == pytest.approx(rel_entr(teacher, student).sum(1).mean(), rel=1e-4)


def test_the_head_starts_as_scikit_learns_ridge_regression():
    inputs, targets = np.random.default_rng(0).normal(2, 1, size=(2, 40, 6))
    wanted = Ridge(alpha=0.1 * 40 * inputs.var(0).mean()).fit(inputs, targets)
    weight, bias = distill.ridge(torch.tensor(inputs), torch.tensor(targets))
    np.testing.assert_allclose(weight, wanted.coef_, atol=1e-5)
    np.testing.assert_allclose(bias, wanted.intercept_, atol=1e-5)


@pytest.mark.parametrize(("small_views", "size"), [(8, 12), (12, 16)])
def test_on_large_images_a_cpu_shrinks_the_teachers_input(
    small_views, size, splits, start, tmp_path
):
    options = {"adapt.small_views": small_views, "model.teacher_size": None}
    given = dict(weights=start, teacher=start, image_size=16)
    whole = distilled(splits, tmp_path / "whole", options, **given)
    log = (whole.work_dir / "train.log").read_text()
    assert f"Teacher: {start} at {size} px" in log and "the last 2 of 3 stages" in log
    distilled(splits, tmp_path / "parts", options | {"train_cfg.stop_at_iter": 3}, **given)
    assert_same_state(whole, distilled(splits, tmp_path / "parts", options, resume=True, **given))


def test_the_cache_changes_the_time_and_nothing_else(splits, start, tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSUP_CACHE", str(tmp_path / "cache"))
    calls, forward = [], FrozenTeacher.__call__
    monkeypatch.setattr(FrozenTeacher, "__call__", lambda *a: calls.append(1) or forward(*a))

    def run(name, **arguments):
        calls.clear()
        return distilled(splits, tmp_path / name, **arguments), len(calls)

    (cold, cold_calls), (warm, warm_calls) = run("cold"), run("warm")
    assert cold_calls > 0 and warm_calls == 0
    (entry,) = (tmp_path / "cache").rglob("teacher-*")
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    damaged, damaged_calls = run("damaged")
    assert damaged_calls == cold_calls
    assert run("other_teacher", teacher=start)[1] == cold_calls
    run("paused", options={"train_cfg.stop_at_iter": 3})
    resumed, _ = run("paused", resume=True)
    monkeypatch.setattr(TeacherFeatures, "_worth_precomputing", lambda _: False)
    live, live_calls = run("live")
    assert live_calls == 7
    for other in (warm, damaged, resumed, live):
        assert_same_state(cold, other)


def first_loss(run):
    return next(line["train/loss"] for line in run.history if "train/loss" in line)


def test_heads_start_in_closed_form_from_weights(splits, start, tmp_path):
    """With itself as the teacher, a student has nothing to learn, and DIET knows each image."""
    plain = [dict(type="View", scale=(1, 1), ratio=(1, 1), flip=0, jitter_prob=0, gray_prob=0)]
    options = {"train_dataloader.dataset.views": plain, "custom_hooks": []}
    given = dict(weights=start, iters=1, amp=False)
    assert first_loss(distilled(splits, tmp_path / "a", options, teacher=start, **given)) < 0.1
    options |= {"model.label_smoothing": 0, "model.temperature": 0.002}
    assert first_loss(train_tiny(splits, tmp_path / "b", "diet", options, **given)) < 0.1


def test_a_weaker_teacher_is_pointed_out_before_training(start, tmp_path, capsys):
    splits = tmp_path / "colours"
    for colour in ("red", "green", "blue"):
        (splits / colour).mkdir(parents=True)
        for index in range(8):
            Image.new("RGB", (16, 16 + index), colour).save(splits / colour / f"{index}.png")
    content = last_checkpoint(start)
    first = next(value for value in content["state_dict"].values() if value.ndim == 4)
    first.zero_()
    torch.save(content, tmp_path / "blind.pth")
    distilled(splits, tmp_path / "a", weights=start, teacher=tmp_path / "blind.pth", iters=1)
    said = capsys.readouterr()
    assert "The teacher scores below the student" in said.out + said.err
    distilled(splits, tmp_path / "b", weights=tmp_path / "blind.pth", teacher=start, iters=1)
    said = capsys.readouterr()
    assert "scores below" not in said.out + said.err


def with_every_term(data, folder, start):
    options = {"model.patch_weight": 1, "model.similarity_weight": 1}
    run = distilled(data, folder, options, weights=start, iters=2)
    return run.history[-1]


def test_every_term_trains_on_two_processes(splits, start, tmp_path):
    line, _ = on_processes(2, with_every_term, splits, tmp_path, start)
    terms = [line[f"train/{name}"] for name in ("cosine", "similarity", "patch")]
    assert min(terms) > 0 and line["train/loss"] == pytest.approx(sum(terms), rel=1e-3)


def test_diet_is_a_smoothed_cross_entropy_on_indices():
    model = selfsup.MODELS.build(dict(type="DIET", backbone=BACKBONE, dataset_size=5)).eval()
    images, indices = torch.randn(3, 3, 16, 16), torch.tensor([4, 0, 2])
    with torch.no_grad():
        logits = normalize(model.backbone(images)) @ model.classifier.weight.numpy().T / 0.1
        found = model([images], mode="loss", indices=indices)["loss"]
    wanted = 0.7 * np.eye(5)[indices] + 0.3 / 5
    assert float(found) == pytest.approx(-(wanted * np.log(softmax(logits, 1))).sum(1).mean())
    with pytest.raises(selfsup.SelfsupError, match="Use simclr"):
        selfsup.MODELS.build(dict(type="DIET", backbone=BACKBONE, dataset_size=10**8))
