"""The commands as functions of the package."""

import inspect
import pickle
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import selfsup
from selfsup.cli.main import main
from tests.detection_sets import scenes, write_voc
from tests.test_docs import ROOT, blocks, commands
from tests.tiny import train_tiny, write_classes


def test_the_functions_return_plain_data_and_print_nothing(tmp_path, capfd):
    data = write_classes(tmp_path / "images", [12, 12])
    write_voc(tmp_path / "boxes", tmp_path / "boxes", scenes(3))
    (tmp_path / "found.json").write_text("[]")
    run = train_tiny(data, tmp_path / "run", recipe="linear", weights="random:convnet", epochs=1)
    capfd.readouterr()

    assert selfsup.check(data)["images"] == 24
    assert selfsup.check(selfsup.pack(data, tmp_path / "pack"))["images"] == 24
    assert 0 <= selfsup.evaluate(run, data)["top1"] <= 100
    assert selfsup.predict(run, data, tmp_path / "out").images == 24
    assert selfsup.score(tmp_path / "boxes", tmp_path / "found.json")["bbox_mAP"] == 0
    assert selfsup.report(run, images=0) == tmp_path / "run" / "report.html"
    assert capfd.readouterr() == ("", "")

    selfsup.pack(data, tmp_path / "loud", verbose=True)
    assert "Packed the images" in capfd.readouterr().out

    (data / "class0" / "broken.png").write_bytes(b"no picture")
    for attempt in ("first", "again"):
        with pytest.warns(selfsup.SelfsupWarning, match="broken.png"):
            assert selfsup.predict(run, data, tmp_path / attempt).skipped == 1
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    "name", ["check", "evaluate", "score", "predict", "transfer", "bench", "report", "pack"]
)
def test_a_missing_input_raises_our_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parameters = inspect.signature(getattr(selfsup, name)).parameters
    assert parameters["verbose"].default is False
    needed = [p for p in parameters.values() if p.default is p.empty and p.kind < p.KEYWORD_ONLY]
    with pytest.raises(selfsup.SelfsupError, match="missing"):
        getattr(selfsup, name)(*(f"missing_{n}" for n in range(len(needed) or 1)))


def test_a_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(selfsup.check)) is selfsup.check


def test_importing_the_package_loads_nothing_heavy():
    code = """
import sys, selfsup
assert not {"torch", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_module_hides_a_public_name():
    modules = {module.name for module in pkgutil.iter_modules(selfsup.__path__)}
    assert not modules & set(selfsup.__all__)


def test_the_manual_s_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "extending.md"
    session, plain, types, config = blocks(page, "python")[:4]  # the task has its own test
    for registry in (selfsup.BACKBONES, selfsup.MODELS, selfsup.EVALUATORS):
        registry.names()  # loads the built-in types, so that only the page's are dropped again
        monkeypatch.setattr(registry, "_module_dict", dict(registry.module_dict))
    names = {}
    exec(session + plain, names)
    assert names["features"].shape == (1797, names["backbone"].out_features)
    assert names["trained"][0].weight.shape == names["net"][0].weight.shape
    Path("my_types.py").write_text(types)
    Path("mine.py").write_text(config)
    assert [main(words) for words in commands(page)[:2]] == [0, 0]
    assert "val/mean_norm" in Path("work_dirs/mine/metrics.jsonl").read_text()
    assert all(re.search(rf"`{name}[`(]", page.read_text()) for name in selfsup.__all__)
