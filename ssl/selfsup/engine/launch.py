"""torchrun, with stop signals passed on to the training processes and no traceback of its own.

Left to itself torchrun dies of SIGUSR1, and kills its processes 30 s after SIGTERM whether or
not they have saved. It only installs those handlers on the main thread, so it runs on another.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence

import psutil
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from selfsup.data.batches.workers import STOP_SIGNALS, cores_per_process


def _pass_on(number: int, _: object) -> None:
    children = psutil.Process().children()
    if not children:
        os._exit(128 + number)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.send_signal(number)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _status(error: ChildFailedError) -> int:
    process, failure = error.get_first_failure()
    if failure.exitcode > 0:
        return failure.exitcode
    name = signal.Signals(-failure.exitcode).name
    print(f"error: process {process} died of {name}. Continue with --resume.", file=sys.stderr)
    return 128 - failure.exitcode


def main(arguments: Sequence[str]) -> int:
    """Take torchrun's arguments. Port 0 stands for any free one."""
    options = torchrun.parse_args(list(arguments))
    options.master_port = options.master_port or _free_port()
    threads = max(1, cores_per_process() // int(options.nproc_per_node))
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    os.environ["SELFSUP_LAUNCHER_PID"] = str(os.getpid())
    logging.disable(logging.ERROR)
    for number in STOP_SIGNALS:
        signal.signal(number, _pass_on)
    status = 1

    def supervise() -> None:
        nonlocal status
        try:
            torchrun.run(options)
            status = 0
        except ChildFailedError as error:
            status = _status(error)
        except DistError as error:
            where = f"{options.master_addr}:{options.master_port}"
            print(
                f"error: the nodes cannot meet at {where}. Check MASTER_ADDR, or set another "
                f"PORT. ({str(error).splitlines()[0]})",
                file=sys.stderr,
            )

    thread = threading.Thread(target=supervise, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.2)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
