"""HTTP to one server. What a server says in an error may quote a record, so only its status code is ever shown."""

import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from pandora_audit.errors import AuditError, InputError
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.served.address import Address

_MOST_FAILURES = 5
_MOST_WAITS = 20  # after a 429, which is no failure
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 300
_PASSING_TROUBLE = (408, 500, 502, 503, 504)
_RESUMES = "There is no verdict. Run again: the answers so far are kept."


class RejectedError(AuditError):
    """The server turned a request down, which may only mean that it lacks that route or field."""


class Client:
    def __init__(self, address: Address, options: ModelOptions) -> None:
        address.check_allowed(options.allowed_hosts)
        self.address, self.concurrency = address, options.concurrency
        self._key = os.environ.get(options.api_key_env, "").strip() if options.api_key_env else ""
        if options.api_key_env and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise InputError("The environment variable that `model.api_key_env` names is not set to a key.")
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=options.timeout,
            limits=httpx2.Limits(max_connections=self.concurrency, max_keepalive_connections=self.concurrency),
            follow_redirects=False,
            trust_env=not address.is_loopback,  # a proxy would see plain HTTP, but only tunnels https
        )
        weakref.finalize(self, self._http.close)
        self._resume_at = 0.0  # shared by all threads, so that one 429 holds them all back

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def each[T, R](self, work: Callable[[T], R], items: Iterable[T], *, at_most: int | None = None) -> Iterator[R]:
        """Yields the results in order, with at most `concurrency` items in flight."""
        workers = min(self.concurrency, at_most or self.concurrency)
        with ThreadPoolExecutor(workers) as pool:
            yield from pool.map(work, items, buffersize=4 * workers)

    def offered(self, url: str, body: Any = None) -> Any:
        """Returns the JSON of a route that not every server has, or None."""
        try:
            return self.ask(url, body, patient=False)
        except RejectedError:
            return None

    def ask(self, url: str, body: Any = None, *, patient: bool = True) -> Any:
        """Returns the JSON of a GET, or of a POST of `body`. Unless `patient`, a 500 counts as a rejection."""
        failures = waits = 0
        while True:
            time.sleep(max(0.0, self._resume_at - time.monotonic()))
            try:
                response = self._http.request("GET" if body is None else "POST", url, json=body)
            except httpx2.HTTPError as error:
                trouble = type(error).__name__
            else:
                status, trouble = response.status_code, f"HTTP {response.status_code}"
                if status == 429 and (waits := waits + 1) <= _MOST_WAITS:
                    self._resume_at = max(self._resume_at, time.monotonic() + _pause_asked(response, waits))
                    continue
                if status != 429 and (status not in _PASSING_TROUBLE or (status == 500 and not patient)):
                    return self._content(response)
            if (failures := failures + 1) >= _MOST_FAILURES or waits > _MOST_WAITS:
                raise AuditError(f"{self.address.host} does not answer ({trouble}). {_RESUMES}")
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (failures - 1))

    def _content(self, response: httpx2.Response) -> Any:
        host, status = self.address.host, response.status_code
        if 300 <= status < 400:
            raise InputError(f"{host} answers with a redirect, and records never follow one. Give the final URL.")
        if status in (401, 403):
            raise InputError(f"{host} refuses access (HTTP {status}). Name the key's variable as `model.api_key_env`.")
        with suppress(ValueError):
            if status == 200:
                return response.json()
        raise RejectedError(
            f"{host} answered HTTP {status}{', but not in JSON' * (status == 200)}. Its words are withheld because "
            "they may quote a record: see the server's own log."
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns a reply of the wrong shape into an error that quotes none of it."""
        try:
            yield
        except AuditError:
            raise
        except KeyError, IndexError, TypeError, ValueError, AttributeError:
            raise AuditError(f"A reply of {self.address.host} lacks what its API promises. {_RESUMES}") from None


def _pause_asked(response: httpx2.Response, waits: int) -> float:
    """Returns the seconds that Retry-After asks for, as a number or as a date, or else a growing pause."""
    asked, seconds = response.headers.get("retry-after", ""), min(_FIRST_PAUSE_SECONDS * 2.0**waits, 30)
    with suppress(ValueError):
        seconds = parsedate_to_datetime(asked).timestamp() - time.time()
    with suppress(ValueError):
        seconds = float(asked)
    return min(max(0.0, seconds), _LONGEST_PAUSE_SECONDS)
