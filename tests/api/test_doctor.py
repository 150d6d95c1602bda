import configparser
import json
import resource
import shutil
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch

import selfsup
from selfsup.cli.main import main
from selfsup.engine import diagnosis
from selfsup.ops.distributed import rank
from tests.processes import on_processes


def test_a_sound_machine(tmp_path, capsys):
    assert main(["doctor", "--device", "cpu", "--json", str(tmp_path / "d.json")]) == 0
    found = json.loads((tmp_path / "d.json").read_text())
    assert found["errors"] == [] and found["numpy"] == version("numpy")
    assert found["open_file_limit"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert not any(isinstance(value, dict) for value in found.values())
    assert torch.__version__ in capsys.readouterr().out


def test_each_fault_comes_with_its_remedy(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(diagnosis, "_driver_gpus", lambda: ["NVIDIA A100"])
    monkeypatch.setitem(diagnosis._CORE, "absent_library", "absent-package")
    monkeypatch.setattr(diagnosis, "EXTRAS", {"video": ("absent_library",)})
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    remedies = [
        "ulimit -n",
        "SELFSUP_CACHE",
        "CUDA build",
        "--no-deps absent-package",
        '".[video]"',
    ]
    for remedy in [*remedies, "--shm-size"] if Path("/dev/shm").is_dir() else remedies:
        assert remedy in said


def test_it_knows_every_extra():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    assert set(diagnosis.EXTRAS) == set(setup["options.extras_require"]) - {"dev"}


def with_a_fault_on_the_second():
    diagnosis._CORE = {}
    diagnosis._OPEN_FILES = 2**62 if rank() else 0
    return selfsup.doctor(device="cpu")


def test_processes_reduce_and_hear_of_each_others_faults():
    first, _ = on_processes(2, with_a_fault_on_the_second)
    assert (first["processes"], first["all_reduce"], first["errors"]) == (2, True, [])
    assert any(text.startswith("On ") and "ulimit" in text for text in first["warnings"])
