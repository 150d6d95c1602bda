"""A command's flags agree with its function."""

import importlib
import inspect
import json
import re

import pytest

import selfsup
from selfsup.api.arguments import data_keys
from selfsup.cli.main import COMMANDS, main, parse
from selfsup.cli.options import Option


def flat(options):
    for each in options:
        yield from [each] if isinstance(each, Option) else flat(each.options)


@pytest.mark.parametrize("name", sorted(set(COMMANDS) & set(selfsup.__all__)))
def test_defaults_are_the_function_s_and_the_help_quotes_them_rightly(name):
    parameters = inspect.signature(getattr(selfsup, name)).parameters
    for option in flat(importlib.import_module(f"selfsup.cli.{name}").OPTIONS):
        assert "default" not in option.settings
        parameter = parameters.get(option.names.split()[0].lstrip("-").replace("-", "_"))
        quoted = re.search(r"\(default: (\S+)\)", option.help)
        if quoted and parameter and parameter.default not in (None, ()):
            assert quoted[1] == str(parameter.default), option.names


def test_openselfsup_s_flags():
    options = parse("train", ["c.py", "--work_dir", "d", "--resume_from", "f", "--pretrained", "w"])
    assert (options.work_dir, options.resume, options.weights) == ("d", "f", "w")
    assert "epochs" not in options


def test_slicing_needs_a_size(capsys):
    assert main(["predict", "w", "images", "--out", "o", "--merge-threshold", "0.3"]) == 1
    assert "--merge-threshold needs --slice-size" in capsys.readouterr().err


def test_data_keys_may_be_nested():
    columns = {"path": "image"}
    found = data_keys({"data.columns": columns, "data.columns.label": "finding"})
    assert found == {"columns": {"path": "image", "label": "finding"}} and len(columns) == 1


def test_doctor_replaces_its_own_findings_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    file = tmp_path / "doctor.json"
    file.touch()  # as mktemp does
    main(["doctor", "--json", str(file)])
    assert "errors" in json.loads(file.read_text())
    main(["doctor", "--json", str(file)])
    file.write_text('{"path": "a.jpg"}\n{"path": "b.jpg"}\n')
    assert main(["doctor", "--json", str(file)]) == 1 and "b.jpg" in file.read_text()


def test_opencv_without_its_system_libraries_gets_a_remedy(monkeypatch, capsys):
    def run():
        raise ImportError("libGL.so.1: cannot open shared object file", name="cv2")

    monkeypatch.setattr("selfsup.cli.list.run", run)
    assert main(["list"]) == 1 and "opencv-python-headless" in capsys.readouterr().err


def test_options_may_stand_between_the_positional_arguments():
    options = parse("select", ["W", "--image-size", "32", "pool", "--count", "3", "--out", "a.txt"])
    assert (options.weights, options.images, options.image_size) == ("W", "pool", 32)
    assert "images" not in parse("select", ["W.npz", "--count", "3", "--out", "a.txt"])
