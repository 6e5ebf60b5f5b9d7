"""Keeps record text out of tracebacks, warnings and logs.

A traceback prints arguments and locals, and a library's message may quote its input. So no exception leaves the engine
as it was raised: `guarded` replaces it with one that has none of the engine's frames and only words that we wrote.
"""

import functools
import logging
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pandora_audit.errors import AuditError

DEBUG_VARIABLE = "PANDORA_AUDIT_DEBUG"


def guarded[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a way into the engine."""

    @functools.wraps(function)
    def entry(*args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        if os.environ.get(DEBUG_VARIABLE) == "1":
            return function(*args, **kwargs)
        try:
            with _libraries_silenced():
                return function(*args, **kwargs)
        except BaseException as error:
            replacement = _scrubbed(error)
        # Raised outside the handler, so that the original is not attached as its context.
        del args, kwargs
        raise replacement

    return entry


def _scrubbed(error: BaseException) -> BaseException:
    if isinstance(error, AuditError):
        return type(error)(*error.args)
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt()
    frames = traceback.extract_tb(error.__traceback__)[:-4:-1]
    where = ", from ".join(f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}" for frame in frames)
    reason = f" ({os.strerror(error.errno)})" if isinstance(error, OSError) and error.errno else ""
    return AuditError(
        f"The audit stopped on {type(error).__name__}{reason} at {where}. Its message is withheld because it may quote "
        f"a record. To see it, run with {DEBUG_VARIABLE}=1 where the output stays private."
    )


@contextmanager
def _libraries_silenced() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
