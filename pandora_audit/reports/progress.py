"""Progress for people: a bar on a terminal, and a plain line now and then in CI."""

import os
import time
from typing import TextIO

from pandora_audit.reports.text import printable

_BAR_SECONDS = 0.1
_LINE_SECONDS = 15


class Display:
    def __init__(self, stream: TextIO, *, bar: bool = True) -> None:
        self._stream = stream
        self._live = bar and stream.isatty() and not os.environ.get("CI")
        self._task = ""
        self._started = self._shown = 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        now, finished = time.monotonic(), done == total
        fresh = task != self._task
        if fresh:
            self._task, self._started = task, now
        if not (fresh or finished or now - self._shown > (_BAR_SECONDS if self._live else _LINE_SECONDS)):
            return
        self._shown, self._task = now, "" if finished else task
        state = f"{done / total:.0%}" if total else f"{done:,}"
        if 0 < done < total and now - self._started > 1:
            state += f", about {(now - self._started) * (total - done) / done:.0f} s left"
        if not self._live:
            self._stream.write(f"pandora-audit: {printable(task)}: {state}\n")
        else:
            # Drawn on the line below, so that pytest's own line of dots stays as it is.
            filled = 24 * done // total if total else 0
            bar = "" if finished else f"{printable(task)[-32:]} [{'#' * filled:<24}] {state}"
            self._stream.write(f"\x1bD\x1bM\x1b7\x1bD\r\x1b[K{bar}\x1b8")
        self._stream.flush()
