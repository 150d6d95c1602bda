"""A command replaces only its own unchanged output, and writes all of it or nothing."""

import errno
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import selfsup
from selfsup.cli.main import COMMANDS, main
from selfsup.console import quoted
from selfsup.data.readers.lists.stated import line_to_paste
from selfsup.storage.outputs import Output
from tests.detection_sets import coco_set, tiny_options
from tests.mask_sets import mask_set, train_segmenter
from tests.tiny import train_tiny, write_splits

CPU = "--device cpu --workers 0"
# Each command with {} for its output, and where it first writes.
WRITERS = {
    "export start.pth {}": "out/w.pth",
    "export classifier {}": "out/c.onnx",
    "export random:resnet18 {} --format transformers": "out/hf",
    f"embed start.pth images/val --out {{}} {CPU}": "out/f.npz",
    f"select start.pth packed --count 2 --out {{}} {CPU}": "out/picks.txt",
    f"probe start.pth --data images --evaluators KNN --save {{}} {CPU}": "out/probe.pth",
    "check images --json {}": "out/check.json",
    "evaluate detector --data boxes --no-score --save-predictions {}": "out/boxes.json",
    "evaluate classifier --data images --plots {}": "plots",
    "report classifier --images 0 --out {}": "out/page.html",
    "predict classifier images/val --out {}": "classified",
    "predict detector boxes --split val --out {}": "detected",
    "predict segmenter masks/val/images --out {}": "segmented",
    "predict detector boxes/val2017/img0.png --format yolo --out {}": "drafted",
}
RESULTS = [  # these write the same kind of file as `check`
    "probe start.pth --data images --json {}",
    "evaluate classifier --data images --json {}",
    "score boxes out/boxes.json --json {}",
    "bench out/c.onnx --json {}",
    "doctor --json {}",
]
WORKERS = {
    "train simclr --data images --work-dir {}": None,
    "demo --work-dir {}": None,
    "auto --data images --val-data images --minutes 1 --weights start.pth --work-dir {}": "search",
    "transfer start.pth --data boxes --work-dir {}": "comparison",
    "pack images {}": None,
}


def run(command, target):
    return main([str(target) if word == "{}" else word for word in command.split()])


def state():
    """A file that is replaced gets another inode or time, even if its bytes are the same."""
    found = {path: path.stat() for path in Path().rglob("*")}
    return {p: (s.st_ino, s.st_mtime_ns) if p.is_file() else None for p, s in found.items()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder of inputs, runs and outputs, and the files that each command wrote there."""
    folder, files = tmp_path_factory.mktemp("everything"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        images = write_splits(Path("images"), (4, 4), (2, 2))
        rows = (f"{path},{path.parent.name}\n" for path in sorted(images.glob("train/*/*")))
        Path("labels.csv").write_text("path,label\n" + "".join(rows))
        Path("train.txt").write_text("images/train/class0/0.png\n")
        selfsup.export(train_tiny(images, "pretrained", iters=1, workers=0), "start.pth")
        once = {"iters": 1, "workers": 0, "batch_size": 4, "device": "cpu"}
        selfsup.train(
            "linear",
            data="labels.csv",
            weights="start.pth",
            work_dir="classifier",
            cfg_options={"report": False},
            **once,
        )
        boxes = coco_set(Path("boxes"), train=4, val=2)
        selfsup.train("fcos", data=boxes, work_dir="detector", cfg_options=tiny_options(), **once)
        train_segmenter(mask_set(Path("masks"), 4, 2), "segmenter", **once)
        selfsup.pack("images/val", "packed", size=16)
        start = {"weights": "start.pth", "teacher": "start.pth", "workers": 0}
        selfsup.auto(images, images, minutes=1e-3, work_dir="search", **start)
        Path("comparison").mkdir()
        Path("comparison/settings.json").write_text('{"format_version": 2, "recipe": {}}')
        for command, target in WRITERS.items():
            before = state()
            assert run(command, target) == 0, command
            new = state().keys() - before.keys()
            files[command] = sorted(p for p in new if p.is_file() and not p.name.startswith("."))
    return folder, files


@pytest.fixture
def files(made, monkeypatch):
    monkeypatch.chdir(made[0])
    return made[1]


def test_every_command_that_writes_is_covered():
    assert {line.split()[0] for line in (*WRITERS, *RESULTS, *WORKERS)} == {*COMMANDS} - {"list"}


@pytest.mark.parametrize("command", [*WRITERS, *RESULTS])
def test_no_output_replaces_any_other_file(files, command):
    before, own = state(), Path(WRITERS.get(command, "out/check.json"))
    targets = [path for path in before if before[path] and path != own]
    if command.startswith("export"):  # one export may take the place of another
        exports = {Path(WRITERS[each]) for each in WRITERS if each.startswith("export")}
        targets = [path for path in targets if path not in {*exports, Path("start.pth")}]
    if command.startswith(("predict", "probe start.pth --data images --ev")):  # they load first
        targets = list({path.suffix: path for path in targets}.values())[::2]
    assert [path for path in targets if run(command, path) != 1] == []
    assert state() == before


@pytest.mark.parametrize("command", WRITERS)
def test_only_an_unchanged_output_is_replaced(files, command, capsys):
    for path in files[command]:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + (b"1" if content.endswith(b"0") else b"0"))
        before = state()
        assert run(command, WRITERS[command]) == 1 and state() == before
        assert f"{path}: it has been changed" in capsys.readouterr().err
        path.write_bytes(content)
    before = state()
    assert run(command, WRITERS[command]) == 0
    after = state()
    assert after.keys() == before.keys() and all(after[p] != before[p] for p in files[command])


@pytest.mark.parametrize("command", WRITERS)
def test_a_copy_is_the_users(files, command, tmp_path, capsys):
    (tmp_path / files[command][-1]).parent.mkdir(parents=True)
    shutil.copy(files[command][-1], tmp_path / files[command][-1])
    assert run(command, tmp_path / WRITERS[command]) == 1
    assert "no record" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "export start.pth start.pth",
        "export classifier start.pth",
        "export classifier/best.pth start.pth",
        "export search start.pth",
        "export out/hf out/hf --format transformers",
        "probe out/probe.pth --data images --save out/probe.pth",
        "predict classifier classified/predictions.csv --out classified",
        "select start.pth out/picks.txt --count 1 --out out/picks.txt",
        "select start.pth images --count 1 --labelled out/picks.csv --out out/picks.txt",
    ],
)
def test_an_earlier_output_that_is_now_an_input_stays(files, command, capsys):
    before = state()
    assert main(command.split()) == 1 and state() == before
    assert "inputs" in capsys.readouterr().err


def test_a_work_folder_keeps_its_names_and_its_command(files, capsys):
    before = state()
    for name in ("epoch_9.pth", "best_loss.pth", "auto.json"):
        assert main(["export", "start.pth", f"pretrained/{name}"]) == 1
    for (command, own), folder in itertools.product(
        WORKERS.items(), ("classifier", "search", "comparison", "out/hf", "labels.csv")
    ):
        if folder != own and not (own and folder == "out/hf"):
            assert run(command, folder) == 1, (command, folder)
    assert run("train simclr --data images --resume --work-dir {}", "search") == 1
    assert "holds the work of `selfsup auto`" in capsys.readouterr().err
    assert state() == before


def failing(function, after):
    """`function`, which finds the disk full once, at its call number `after`."""
    calls = itertools.count()

    def call(*arguments):
        if next(calls) == after:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*arguments)

    return call


@pytest.mark.parametrize("command", [c for c in WRITERS if c.startswith(("select", "predict seg"))])
def test_a_full_disk_at_any_moment_leaves_the_old_output_whole(files, command, capsys):
    before, target = state(), WRITERS[command]
    for calls in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", failing(os.replace, calls))
            if run(command, target) == 0:
                break
        said = capsys.readouterr().err
        assert "No space left" in said and ".partial" not in said and state() == before
    assert calls > 2 * len(files[command])


def test_a_full_disk_is_an_error_for_onnx_export_too(files, monkeypatch):
    before = state()
    monkeypatch.setattr("onnx.save", failing(None, 0))
    with pytest.raises(selfsup.SelfsupError, match=r"Cannot write out/c\.onnx: No space"):
        selfsup.export("classifier", "out/c.onnx")
    assert state() == before


def write(folder, **texts):
    with Output(folder, "notes").draft(*texts, prune=True) as draft:
        for name, text in texts.items():
            (draft / name).write_text(text)


def test_a_command_can_be_repeated_after_a_kill_between_two_moves(tmp_path):
    write(tmp_path, a="1", b="1", c="1")
    write(tmp_path, a="2", b="2", c="2")
    (tmp_path / "b").write_text("1")
    write(tmp_path, a="3", b="3")
    assert {path.name: path.read_text() for path in tmp_path.glob("?")} == {"a": "3", "b": "3"}


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    refused = pytest.raises(selfsup.SelfsupError, match="Will not overwrite")
    with refused, Output(tmp_path, "notes").draft("a") as draft:
        (draft / "a").write_text("ours")
        (tmp_path / "a").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


@given(st.text("a $'\"`\\!()*;\n~#é"))
def test_the_shell_reads_a_quoted_word_as_it_is(word):
    line = f"printf '%s|' {quoted(word)} {line_to_paste(label=word)}"
    said = subprocess.run(["sh", "-c", line], capture_output=True, text=True, check=True).stdout
    assert said == f"{word}|--cfg-options|data.columns=dict(label={word!r})|"
