"""Where records may be sent."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from pandora_audit.errors import InputError, printable


@dataclass(frozen=True)
class Address:
    api: str
    """The URL beneath which `/models` and `/completions` lie."""
    host: str
    """The host and its port, as shown to the user."""
    host_name: str
    is_loopback: bool

    @property
    def root(self) -> str:
        """The URL beneath which llama-server and Ollama have their own routes."""
        return self.api.removesuffix("/v1")

    @classmethod
    def parsed(cls, url: str) -> Address:
        """No error repeats the URL, which may hold a key."""
        try:
            parts = urlsplit(url.strip())
            name, _ = parts.hostname or "", parts.port
        except ValueError:
            raise InputError("The model's URL is not valid. Write it as https://HOST/v1.") from None
        if "@" in url or parts.query or parts.fragment or not name or "\\" in url:
            raise InputError(
                "A model's URL may hold only a host, a port and a path, because it is shown in reports. Put the key in "
                "an environment variable, and name that as `model.api_key_env`."
            )
        loopback = _is_loopback(name)
        if parts.scheme != "https" and not (loopback and parts.scheme == "http"):
            raise InputError(f"Training records would travel to {printable(name)} unencrypted. Use https.")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        return cls(f"{parts.scheme}://{parts.netloc}{path}", printable(parts.netloc), name, loopback)

    def check_allowed(self, allowed_hosts: tuple[str, ...]) -> None:
        if not self.is_loopback and self.host_name not in (each.lower() for each in allowed_hosts):
            raise InputError(
                f"The audit would send training records to {printable(self.host_name)}. If that host may have them, "
                "add it to `allowed_hosts` under [model]."
            )


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
