"""The `selfsup` command. A subcommand is a module with EXAMPLE, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import time
from collections.abc import Sequence

from selfsup.errors import SelfsupError, suggest

COMMANDS = {
    "demo": "pretrain on scikit-learn's digits in about a minute, then probe and export",
    "auto": "the best backbone for your images that a time limit allows",
    "train": "pretrain, or train a classifier, a detector or a segmenter",
    "probe": "kNN, linear and other scores of a frozen backbone",
    "embed": "write the features of images to an .npz file",
    "select": "which images to label, best first",
    "export": "write weights for another framework, or an ONNX model",
    "check": "what a data set holds and what is wrong with it",
    "evaluate": "score a classifier, a detector or a segmenter on a data set",
    "score": "score saved detections against the ground truth",
    "predict": "write a trained model's labels, boxes or masks for images",
    "transfer": "compare backbones by fine-tuning the same detector or segmenter on each",
    "bench": "latency, memory and accuracy in real runtimes",
    "report": "one HTML page about one run or several",
    "pack": "resize images into memory-mapped shards",
    "doctor": "check this machine's libraries, devices and processes",
    "list": "the recipes, backbones and evaluators",
}

_NO_LIBGL = (
    "OpenCV cannot find a system library ({error}). Install it (apt-get install libgl1 "
    "libglib2.0-0), or run: pip install --force-reinstall --no-deps opencv-python-headless"
)


def _overview() -> str:
    rows = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: selfsup COMMAND [options]\n\n"
        "Self-supervised pretraining, from a folder of images to a measured model.\n\n"
        f"commands:\n{rows}\n\n"
        "example:\n  selfsup train simclr --data photos/\n\n"
        "`selfsup COMMAND --help` shows a command's options."
    )


def parse(name: str, arguments: Sequence[str]) -> argparse.Namespace:
    """A subcommand's options, with the words they came from as `arguments`."""
    if name not in COMMANDS:
        raise SelfsupError(f"Unknown command '{name}'. {suggest(name, COMMANDS)}")
    command = importlib.import_module(f"selfsup.cli.{name}")
    parser = argparse.ArgumentParser(
        prog=f"selfsup {name}",
        description=COMMANDS[name],
        epilog=f"example:\n  {command.EXAMPLE}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE",
        help="your own Python file or module that registers types; may be repeated",
    )
    parser.set_defaults(run=command.run, arguments=list(arguments), began=time.time())
    return parser.parse_args(arguments)


def _dispatch(name: str, arguments: Sequence[str]) -> int:
    options = parse(name, arguments)
    if options.imports:
        from selfsup.plugins import import_plugins

        import_plugins(options.imports)
    return options.run(options) or 0


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview())
        return 0 if arguments else 2
    if arguments[0] == "--version":
        from selfsup.version import __version__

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
        if "libGL" not in str(error) and "libgthread" not in str(error):
            raise
        print("error: " + _NO_LIBGL.format(error=error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
