"""Where audits do their work. Those that share a workspace share their models, sample and scores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pandora_audit.support.cache import Cache
from pandora_audit.support.progress import Progress, silent

if TYPE_CHECKING:
    from pandora_audit.models.ranks import Ranks


@dataclass(frozen=True, repr=False, eq=False)
class Workspace:
    cache: Cache
    progress: Progress = silent
    ranks: Ranks | None = None
    """The other processes under torchrun."""
    scratch: dict[object, Any] = field(default_factory=dict, init=False)
    """What is too large to keep once an attack has run on every reading of the whole sample."""
    _computed: dict[object, Any] = field(default_factory=dict, init=False)

    def once[T](self, key: object, compute: Callable[[], T]) -> T:
        """Returns what `compute` gave the first time. Unlike the cache, this stays in memory, so it may hold text."""
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]  # type: ignore[no-any-return]
