"""The acceptance run's own bookkeeping. Its small form is `make test-gpu ARGS=...`."""

import json
import multiprocessing
import os

import pytest
import torch

from tests.gpu import acceptance, parts


@pytest.fixture
def accept(tmp_path, monkeypatch):
    for name in ("SELFSUP_CACHE", "HF_HUB_OFFLINE"):  # which the run sets
        monkeypatch.setenv(name, os.environ.get(name, ""))

    def run(*only):
        files = ["--out", str(tmp_path / "r.md"), "--json", str(tmp_path / "r.json")]
        arguments = ["--device", "cpu", "--small", *files, "--only", *only]
        status = acceptance.main(arguments, multiprocessing.get_context("fork"))
        return (
            status,
            json.loads((tmp_path / "r.json").read_text()),
            (tmp_path / "r.md").read_text(),
        )

    return run


def test_what_was_skipped_failed_or_crashed_is_never_passed(accept, monkeypatch):
    def skip():
        raise parts.Skipped("No such card.")

    checks = {
        "good": lambda: "Fine.",
        "absent": skip,
        "bad": lambda: 1 / 0,
        "fatal": lambda: os._exit(3),
    }
    monkeypatch.setitem(parts.PARTS, "speed", lambda _: checks.items())
    status, found, report = accept("speed")
    assert status == 1 and found["passed"] == 1 and found["kills: all"] == "skipped"
    assert [found[f"speed: {name}"] for name in checks] == ["passed", "skipped", "failed", "failed"]
    assert "No such card." in report and "Traceback" in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="a fork could not use autograd")
def test_the_quick_parts_of_the_small_form_pass(accept):
    status, found, report = accept("amp", "kills", "speed")
    assert (status, found["passed"]) == (0, 4), report
