"""Unpacking a release from this clone's history, and running programs on it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def install(commit, target):
    """The source tree is the installed package: nothing in it is compiled."""
    archive = subprocess.run(
        ["git", "archive", commit, "ssl", "configs", "docs"],
        cwd=HERE.parents[1],
        capture_output=True,
    )
    assert archive.returncode == 0, f"{commit} is not in this clone: git fetch --unshallow"
    subprocess.run(["tar", "-x", "-C", target], input=archive.stdout, check=True)
    return target / "ssl"


def remove_outputs(folder, *names):
    """The upgrade step for outputs from before there were records of them, which are refused."""
    for path in (folder / name for name in names):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def run_program(program, package, folder, *arguments):
    """Run a program of this folder in `folder`, with the selfsup that lies in `package`."""
    done = subprocess.run(
        [sys.executable, HERE / program, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(package)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
