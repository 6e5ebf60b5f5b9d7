"""What one forward pass says about each token, and where that is kept between runs."""

import time
import uuid
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import xxhash
from safetensors.numpy import load, save

from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.support.cache import Cache
from pandora_audit.support.versions import code_digest

_FLUSH_SECONDS = 5


@dataclass(frozen=True, repr=False, eq=False)
class TokenStats:
    """A model's statistics of a record, with one row for each scored token, in nats."""

    table: Floats

    @classmethod
    def of(cls, *, logp: Floats, top_logp: Floats, **from_logits: Floats) -> TokenStats:
        """Builds the table from its columns. Only a model that shows its logits has `mean`, `std` and `top_logit`."""
        unknown = np.full_like(logp, np.nan)
        rest = {"mean": unknown, "std": unknown, "top_logit": top_logp} | from_logits
        return cls(np.stack([logp, top_logp, *rest.values()], 1))

    @property
    def logp(self) -> Floats:
        """The log-probability of the true token."""
        return self.table[:, 0]

    @property
    def top_logp(self) -> Floats:
        return self.table[:, 1]

    @property
    def mean(self) -> Floats:
        """The mean of the log-probability under the model's own distribution."""
        return self.table[:, 2]

    @property
    def std(self) -> Floats:
        return self.table[:, 3]

    @property
    def top_logit(self) -> Floats:
        """The highest logit. It is not normalised, because a repetition penalty acts on raw logits."""
        return self.table[:, 4]

    @property
    def correct(self) -> Bools:
        """Whether the true token is the model's first choice."""
        return self.logp >= self.top_logp

    @property
    def loss(self) -> float:
        return -float(self.logp.mean())

    def __len__(self) -> int:
        return len(self.table)

    def at(self, places: Ints) -> TokenStats:
        """Returns the rows of the tokens at these positions of a whole sequence, whose first token has no row."""
        return TokenStats(self.table[places - 1].astype(np.float64))


def sequence_key(ids: Ints) -> bytes:
    return xxhash.xxh3_128_digest(ids.astype(np.int64).tobytes())


class StatsStore:
    """Keeps one model's statistics by `sequence_key`, and saves them often so that a broken run can resume."""

    def __init__(self, cache: Cache, model_digest: str) -> None:
        self._cache = cache
        self._section = f"stats-{code_digest()[:16]}/{model_digest}"
        self._shards_read: set[str] = set()
        self._unsaved: list[bytes] = []
        self._saved_at = time.monotonic()
        self.known: dict[bytes, TokenStats] = {}

    def lock(self) -> AbstractContextManager[None]:
        return self._cache.lock(self._section)

    def refresh(self) -> None:
        for shard in set(self._cache.keys(self._section)) - self._shards_read:
            self._shards_read.add(shard)
            if (content := self._cache.read(shard)) is not None:
                arrays = load(content)
                tables = np.split(arrays["tables"], arrays["ends"][:-1])
                self.known |= {
                    key.tobytes(): TokenStats(table) for key, table in zip(arrays["keys"], tables, strict=True)
                }

    def clear(self) -> None:
        self._cache.remove(self._section)
        self.known, self._unsaved = {}, []

    def add(self, key: bytes, stats: TokenStats) -> None:
        self.known[key] = stats
        self._unsaved.append(key)
        if time.monotonic() - self._saved_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        keys, self._unsaved, self._saved_at = self._unsaved, [], time.monotonic()
        if keys and self._cache.folder:
            tables = [self.known[key].table for key in keys]
            arrays = {
                "keys": np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1),
                "ends": np.cumsum([len(table) for table in tables]),
                "tables": np.concatenate(tables),
            }
            shard = f"{self._section}/{uuid.uuid4().hex}"
            self._shards_read.add(shard)
            self._cache.write(shard, save(arrays))
