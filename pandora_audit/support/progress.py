"""How the engine says what it is doing without printing."""

from collections.abc import Callable, Iterator, Sequence

Progress = Callable[[str, int, int], None]
"""Called with a task's name, the units done and the units in all."""


def silent(task: str, done: int, total: int) -> None:
    """The library's default: report nothing."""


def tracked[T](items: Sequence[T], task: str, progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items):
        progress(task, done, len(items))
        yield item
    if items:
        progress(task, len(items), len(items))


def announce(progress: Progress, news: str) -> None:
    """Says something at once. It travels as a task with nothing to do."""
    progress(news, 0, 0)
