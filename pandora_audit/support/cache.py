"""A private store of results, keyed by content. It holds no record text and no token ids.

Entries are immutable and carry a checksum, so a killed run, a full disk or a second writer can lose an entry but never
corrupt one. Failing to write is not an error: the audit goes on and a later run repeats the work.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock

from pandora_audit.errors import InputError
from pandora_audit.support.files import digest, file_digest, file_stamp, write_atomically

CACHE_VARIABLE = "PANDORA_AUDIT_CACHE"
SIZE_VARIABLE = "PANDORA_AUDIT_CACHE_GB"
_USUAL_GIGABYTES = 5
_BLOCK_BYTES = 4096
_MARKER = ".pandora-audit-cache"
_CHECKSUM_BYTES = 16
_SETTLED_SECONDS = 2  # a file changed more recently could change again within one tick of a coarse clock


class Cache:
    """The cache at a location: `True` is the user's cache folder, `False` keeps nothing, and a path is that folder."""

    def __init__(self, location: bool | str | os.PathLike[str] = True) -> None:
        usual = platformdirs.user_cache_dir("pandora-audit")
        location = os.environ.get(CACHE_VARIABLE) or usual if location is True else location
        self.folder = None if location is False else Path(location).expanduser().absolute()
        self._room = -1.0  # how many bytes may be written before the size is looked at again
        if self.folder is not None:
            self._limit = _size_limit()
            try:
                # A folder that holds other things is not ours to lock or fill, so the cache goes inside it.
                if location != usual and not _is_ours(self.folder):
                    self.folder /= "pandora-audit-cache"
                    if not _is_ours(self.folder):
                        raise OSError(errno.ENOTEMPTY, "it holds files that we did not write")
                self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                (self.folder / _MARKER).touch(mode=0o600)
                self.folder.chmod(0o700)
            except OSError as error:
                raise InputError(
                    f"Cannot make a private cache at {self.folder}: {error.strerror}. Set `cache` or {CACHE_VARIABLE} "
                    "to a folder of your own, or turn the cache off."
                ) from None

    def read(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        try:
            stored = (self.folder / key).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        with suppress(OSError):
            os.utime(self.folder / key)  # what was used last is pruned last
        return content if xxhash.xxh3_128_digest(content) == checksum else None

    def write(self, key: str, content: bytes) -> None:
        if self.folder is not None:
            self._room -= max(len(content), _BLOCK_BYTES)
            if self._room < 0:
                self._prune()
            with suppress(OSError):
                self._make_parents(key)
                write_atomically(self.folder / key, xxhash.xxh3_128_digest(content) + content, private=True)

    def _prune(self) -> None:
        """Removes the entries that were used longest ago, until a tenth of the limit is free."""
        assert self.folder
        entries = []
        for folder, _, names in self.folder.walk():
            for name in names if folder not in (self.folder, self.folder / "locks") else ():
                with suppress(OSError):
                    status = (folder / name).stat()
                    entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), folder / name))
        size = sum(size for _, size, _ in entries)
        for _, own, path in sorted(entries):
            if size <= 0.9 * self._limit:
                break
            size -= own
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()
        self._room = self._limit - size

    def remove(self, section: str) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder / section, ignore_errors=True)

    def keys(self, section: str) -> list[str]:
        paths = [] if self.folder is None else sorted((self.folder / section).glob("[!.]*"))
        return [f"{section}/{path.name}" for path in paths]

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Makes other processes wait for this piece of work instead of repeating it."""
        with ExitStack() as stack:
            if self.folder is not None:
                with suppress(OSError):
                    self._make_parents("locks/lock")
                    stack.enter_context(FileLock(self.folder / "locks" / digest(key), mode=0o600))
            yield

    def _make_parents(self, key: str) -> None:
        assert self.folder
        for parent in reversed(Path(key).parents):
            (self.folder / parent).mkdir(exist_ok=True, mode=0o700)

    def remember(self, key: str, compute: Callable[[], bytes]) -> bytes:
        content = self.read(key)
        if content is None:
            with self.lock(key):
                content = self.read(key)
                if content is None:
                    content = compute()
                    self.write(key, content)
        return content

    def file_digest(self, path: Path) -> str:
        """Returns the hash of a file's bytes, read again only when the file has been touched."""
        stamp = file_stamp(path)
        if time.time() - stamp[-1] / 1e9 < _SETTLED_SECONDS:
            return file_digest(path)
        return self.remember(f"files/{digest(stamp)}", lambda: file_digest(path).encode()).decode()


def _size_limit() -> float:
    with suppress(ValueError):
        if (gigabytes := float(os.environ.get(SIZE_VARIABLE) or _USUAL_GIGABYTES)) > 0:
            return gigabytes * 1e9
    raise InputError(f"{SIZE_VARIABLE} must be a number of gigabytes above 0.")


def _is_ours(folder: Path) -> bool:
    names = os.listdir(folder) if folder.exists() else []
    return not names or _MARKER in names
