"""The `selfsup` command. A subcommand is a module with a summary, EXAMPLE, OPTIONS and `run`.

`run` gets the options that were typed as keywords. It imports its function from `selfsup.api`
only then, so that --help does not wait for torch.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import io
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from selfsup.cli.options import Option
from selfsup.errors import SelfsupError, suggest
from selfsup.plugins import import_plugins
from selfsup.storage.outputs import output_file
from selfsup.version import __version__

COMMANDS = (
    *("demo", "auto", "train", "probe", "embed", "select", "export", "check", "evaluate"),
    *("score", "predict", "transfer", "bench", "report", "pack", "doctor", "list"),
)
_IMPORT = Option(
    "--import",
    "your own Python file or module that registers types; may be repeated",
    dest="imports",
    action="append",
    default=[],
    metavar="FILE",
)
_NO_OPENCV = (
    "OpenCV cannot be loaded ({error}). Install its system libraries (apt-get install libgl1 "
    "libglib2.0-0), or run: pip install --force-reinstall --no-deps opencv-python-headless"
)


def _command(name: str) -> Any:
    if name not in COMMANDS:
        raise SelfsupError(f"Unknown command '{name}'. {suggest(name, COMMANDS)}")
    return importlib.import_module(f"selfsup.cli.{name}")


def _overview() -> str:
    rows = "\n".join(f"  {name:<10}{_command(name).__doc__}" for name in COMMANDS)
    return (
        "usage: selfsup COMMAND [options]\n\n"
        "Self-supervised pretraining, from a folder of images to a measured model.\n\n"
        f"commands:\n{rows}\n\n"
        "example:\n  selfsup train simclr --data photos/\n\n"
        "`selfsup COMMAND --help` shows a command's options."
    )


def parse(name: str, arguments: Sequence[str]) -> argparse.Namespace:
    """The options that were typed, with `imports`, the typed `arguments` and when it `began`."""
    command = _command(name)
    parser = argparse.ArgumentParser(
        prog=f"selfsup {name}",
        description=command.__doc__,
        epilog=f"example:\n  {command.EXAMPLE}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for option in (*command.OPTIONS, _IMPORT):
        option.add_to(parser)
    parser.set_defaults(run=command.run, arguments=list(arguments), began=time.time())
    return parser.parse_intermixed_args(arguments)


def _dispatch(name: str, arguments: Sequence[str]) -> int:
    options = vars(parse(name, arguments))
    run = options.pop("run")
    import_plugins(options["imports"])
    for key in ("imports", "arguments", "began"):  # only for a `run` that asks for them by name
        if key not in inspect.signature(run).parameters:
            del options[key]
    if not (target := options.pop("json", None)):
        return run(**options) or 0
    with output_file(target, "results", options) as draft:
        return run(**options, json=draft) or 0


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview())
        return 0 if arguments else 2
    if arguments[0] == "--version":
        print(f"selfsup {__version__}")
        return 0
    try:
        return _dispatch(arguments[0], arguments[1:])
    except SelfsupError as error:
        if os.environ.get("SELFSUP_DEBUG"):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except ImportError as error:
        if error.name != "cv2":
            raise
        print("error: " + _NO_OPENCV.format(error=error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
