"""Ending a process with its parent."""

from __future__ import annotations

import os
import threading
import time


def exit_with(parent: int) -> None:
    """End this process as soon as `parent` is gone, so that a killed job leaves no orphans."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
