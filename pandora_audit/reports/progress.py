"""Progress for people: a bar on a terminal, and a plain line now and then in CI."""

import os
import time
from typing import TextIO

lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress

from pandora_audit.errors import printable

_LINE_SECONDS = 15


class Display:
    """A progress callback that writes to `stream`. Call `close` when the work ends."""

    def __init__(self, stream: TextIO, *, bar: bool = True) -> None:
        self._stream = stream
        self._draws_bar = bar and stream.isatty() and not os.environ.get("CI")
        self._bar: Progress | None = None
        self._task, self._shown_at = "", 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        if task != self._task:
            self.close()
        if not done and not total:
            self._stream.write(f"pandora-audit: {printable(task)}\n")
            self._stream.flush()
        elif self._draws_bar:
            self._bar = self._bar or self._new_bar(task)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)
        elif task != self._task or done == total or time.monotonic() - self._shown_at > _LINE_SECONDS:
            state = f"{done / total:.0%}" if total else f"{done:,}"
            self._stream.write(f"pandora-audit: {printable(task)}: {state}\n")
            self._stream.flush()
            self._shown_at = time.monotonic()
        self._task = task
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._task = None, ""

    def _new_bar(self, task: str) -> Progress:
        bar = Progress(console=Console(file=self._stream), transient=True, redirect_stdout=False, redirect_stderr=False)
        bar.add_task(escape(printable(task)[-48:]))
        bar.start()
        return bar
