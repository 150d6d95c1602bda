import csv
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import selfsup
from selfsup import select
from selfsup.cli.main import main
from selfsup.errors import SelfsupError
from selfsup.tasks.classification import cover as covering
from selfsup.tasks.classification.cover import COPY, Reduction, cover, uncertainty
from tests.tiny import write_classes, write_splits

WEIGHTS = "random:convnet"


def clusters(sizes, spread=0.15, width=32):
    generator = torch.Generator().manual_seed(0)
    labels = torch.repeat_interleave(torch.tensor(sizes))
    noise = spread * torch.randn(len(labels), width, generator=generator)
    return F.normalize(torch.eye(width)[labels] + noise), labels


def first(count, points, known=None, weights=None):
    return list(
        itertools.islice(cover(points, points[:0] if known is None else known, weights), count)
    )


def test_each_pick_is_the_one_that_adds_most_to_the_cover():
    points, _ = clusters([60, 40, 20])
    weights = torch.linspace(0.1, 1, len(points))
    kernel = -torch.cdist(points, points).double().numpy().clip(min=(2 - 2 * COPY) ** 0.5)
    picked = [3, 70]
    for _ in range(20):
        totals = np.maximum(kernel, kernel[picked].max(0)) @ weights.numpy()
        picked.append(int(totals.argmax()))
    assert first(20, points, points[[3, 70]], weights) == picked[2:]


def test_small_groups_are_reached_before_large_ones_are_repeated():
    points, labels = clusters([200, 100, 30, 15], spread=0.08)
    assert labels[first(4, points)].tolist() == [0, 1, 2, 3]
    assert labels[first(2, points, known=torch.eye(32)[:2])].tolist() == [2, 3]


def test_a_crowd_of_near_duplicates_is_picked_once():
    points, _ = clusters([20, 20])
    crowd = F.normalize(points[0] + 0.004 * torch.randn(300, 32))
    picks = first(1000, torch.cat([points, crowd]))
    assert len(picks) == 40 and sum(row == 0 or row >= 40 for row in picks) == 1


def test_a_large_pool_is_covered_in_cells_about_as_well(monkeypatch):
    points, _ = clusters([300, 200, 100], spread=0.2, width=8)
    exact = first(100, points)
    for name, value in {"_SAMPLE": 200, "_FIRST_PICKS": 20, "_CELL": 100}.items():
        monkeypatch.setattr(covering, name, value)
    picks = first(100, points)

    def gap(rows):
        return float(1 - (points @ points[rows].T).amax(1).mean())

    assert gap(picks) < 1.05 * gap(exact) < gap(list(range(0, 600, 6)))
    assert (points[picks] @ points[picks].T).triu(1).max() < COPY


def test_the_reduction_is_scikit_learns_pca():
    from sklearn.decomposition import PCA

    features = torch.randn(200, 20) * torch.linspace(1, 5, 20) + 7
    ours = Reduction(features, 5)(features)
    theirs = F.normalize(torch.tensor(PCA(5).fit_transform(features.numpy())))
    torch.testing.assert_close(ours @ ours.T, theirs @ theirs.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("several", [False, True])
def test_doubt_lies_between_classes_and_needs_enough_labels(several):
    points, labels = clusters([10, 10])
    labels = (F.one_hot(labels) if several else labels).numpy()
    asked = F.normalize(torch.eye(32)[0] + torch.tensor([[0.0], [1.0]]) * torch.eye(32)[1])
    inside, between = uncertainty(asked, points, labels)
    assert inside < 0.2 and between > 0.7
    assert uncertainty(asked, points[7:13], labels[7:13]) is None


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pool").mkdir()
    for path in write_classes("classes", [12, 12, 12]).glob("*/*.png"):
        shutil.copy(path, f"pool/{path.parent.name}_{path.name}")
    return Path("pool")


def fill(table, count):
    rows = list(csv.reader(Path(table).read_text().splitlines()))
    for row in rows[1 : count + 1]:
        row[1] = Path(row[0]).name[:6]
    with open(table, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return [row[0] for row in rows[1:]]


def test_the_command_writes_a_list_a_table_and_a_sheet(pool, capsys):
    (pool / "broken.png").write_bytes(b"no picture")
    assert main(["select", WEIGHTS, "pool", "--count", "12", "--out", "out/picks.txt"]) == 0
    assert "broken.png" in capsys.readouterr().out
    picks = Path("out/picks.txt").read_text().splitlines()
    assert len(set(picks)) == 12 and all(Path(path).is_file() for path in picks)
    with open("out/picks.csv") as file:
        assert list(csv.DictReader(file)) == [{"path": path, "label": ""} for path in picks]
    assert Image.open("out/picks.jpg").width == 1500
    assert [str(Path(path).resolve()) for path in select(WEIGHTS, pool, 5)] == picks[:5]
    assert selfsup.embed(WEIGHTS, "out/picks.txt")[1] == picks


def test_identical_images_are_never_both_picked(pool):
    for path in list(pool.iterdir())[:10]:
        Image.open(path).save(path.with_suffix(".bmp"))
    with pytest.warns(match="Only 36 distinct"):
        picks = select(WEIGHTS, pool, 100)
    assert len(picks) == len({Path(path).stem for path in picks}) == 36


@pytest.mark.parametrize("filled", [16, 20])
def test_going_on_from_a_filled_table(pool, filled, caplog):
    select(WEIGHTS, pool, 20, out="picks.txt")
    done = fill("picks.csv", filled)[:filled]
    more = select(WEIGHTS, pool, 36 - filled, labelled="picks.csv", out="more.txt")
    assert len({*more, *done}) == 36
    assert f"Going on from {filled} images, to pick ones that a probe" in caplog.text
    before = Path("picks.csv").read_bytes()
    with pytest.raises(SelfsupError, match="may hold labels"):
        select(WEIGHTS, pool, 3, out="picks.txt")
    assert Path("picks.csv").read_bytes() == before
    assert len(select(WEIGHTS, pool, 3, out="more.txt")) == 3  # nothing was filled in there


def test_held_out_images_are_neither_picked_nor_count_as_picks(tmp_path):
    root = write_splits(tmp_path, (4, 4, 4), (8, 8, 8))
    picks = select(WEIGHTS, root / "train", 6)
    assert select(WEIGHTS, root, 6) == picks
    assert len(select(WEIGHTS, root / "val", 6)) == 6


def test_stored_features_keep_held_out_images_and_their_copies_out(tmp_path):
    root = write_splits(tmp_path / "test", (4, 4, 4), (8, 8, 8))
    (root / "val").rename(root / "test")
    picks = select(WEIGHTS, root, 6)
    selfsup.embed(WEIGHTS, root, file := tmp_path / "features.npz")
    assert select(file, count=6) == select(file, root, 6) == picks
    assert len(select(file, root / "test", 6)) == 6
    with np.load(file) as new:
        np.savez(tmp_path / "old.npz", features=new["features"], paths=new["paths"])
    assert select(tmp_path / "old.npz", count=6) == picks

    shutil.copytree(root / "test/class0", tmp_path / "pool")
    shutil.copy(write_classes(tmp_path, [1], seed=7) / "class0/0.png", tmp_path / "pool/new.png")
    selfsup.embed(WEIGHTS, tmp_path / "pool", file)
    for weights, images in ((WEIGHTS, tmp_path / "pool"), (WEIGHTS, file)):
        with pytest.warns(match="Only 1 distinct"):
            assert select(weights, images, 3, labelled=root) == [str(tmp_path / "pool/new.png")]


def test_stored_features_give_the_same_picks(pool):
    selfsup.embed(WEIGHTS, pool, "features.npz")
    picks = select(WEIGHTS, pool, 6)
    for given in (("features.npz", None), ("features.npz", pool), (WEIGHTS, "features.npz")):
        assert select(*given, 6) == picks
    Path(picks[0]).unlink()
    assert select("features.npz", count=5) == picks[1:]


def test_labelled_images_outside_stored_features_need_the_same_weights(pool):
    selfsup.embed(WEIGHTS, pool, "features.npz")
    other = write_classes("other", [3, 3], seed=5)
    picks = select(WEIGHTS, pool, 6, labelled=other)
    assert select(WEIGHTS, "features.npz", 6, labelled=other) == picks
    with pytest.raises(SelfsupError, match="name the weights"):
        select("features.npz", count=6, labelled=other)
    with pytest.raises(SelfsupError, match="not made by these weights"):
        select(WEIGHTS, "features.npz", 6, labelled=other, image_size=24)


def test_images_that_are_no_files_are_saved_for_the_labeller(pool):
    assert main(["pack", "pool", "packed", "--size", "16"]) == 0
    picks = select(WEIGHTS, "packed", 4, out="picks.txt")
    originals = [np.asarray(Image.open(path)) for path in pool.iterdir()]
    assert all(any(np.array_equal(Image.open(p), o) for o in originals) for p in picks)
    assert not {*picks} & {*select(WEIGHTS, "packed", 4, labelled="picks.txt", out="more.txt")}


def test_bad_requests(pool):
    Path("empty.npz").write_bytes(b"")
    Path("cat.jpg").write_bytes(b"mine")
    for message, arguments in {
        "above 0": dict(count=0),
        "picks.txt": dict(out="picks.csv"),
        "overwrite cat.jpg": dict(out="cat.txt"),
        "which IMAGES": dict(images=None),
        "Cannot read empty.npz": dict(images="empty.npz"),
        "No image is left": dict(labelled=pool),
    }.items():
        with pytest.raises(SelfsupError, match=message):
            select(WEIGHTS, **{"images": pool, "count": 3, **arguments})
