"""What a server says that it serves, and which of those models is meant."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from pandora_audit.errors import InputError, printable
from pandora_audit.models.served.client import Client

_MOST_NAMES_SHOWN = 12


@dataclass(frozen=True, repr=False)
class Server:
    client: Client
    model: str
    """The name to send."""
    listed: list[str]
    parent: str | None = None
    """The model beneath this one, if the server says that this is an adapter."""
    context_length: int | None = None
    bits_a_weight: float | None = None
    slots: int | None = None
    """How many requests llama-server works on at once. None for any other server."""
    adapters: list[dict[str, Any]] = field(default_factory=list)
    """llama-server's `lora` field. It is always sent in full, since an empty list leaves every adapter on."""
    is_ollama: bool = False

    @property
    def host(self) -> str:
        return self.client.address.host


def find_model(client: Client, name: str | None, setting: str, *, bare: bool = False) -> Server:
    """Returns the model that `setting` names, or else the server's only one. `bare` turns its adapters off."""
    address = client.address
    with client.reading():
        cards = {str(card["id"]): card for card in (client.offered(f"{address.api}/models") or {}).get("data") or []}
        properties = _own_route(client, "props")
        settings = properties.get("default_generation_settings")
        adapters = (client.offered(f"{address.root}/lora-adapters") or []) if settings else []
        by_file = {PurePath(each["path"]).stem: each["id"] for each in adapters}
        name = name if name is not None or len(cards) != 1 else next(iter(cards))
        aliases = [alias for card in cards.values() for alias in card.get("aliases") or []]
        is_ollama = not settings and "models" in _own_route(client, "api/tags")
        name = f"{name}:latest" if is_ollama and f"{name}:latest" in cards else name
        known = {*cards, *aliases, *by_file}
        if name is None or (cards and name not in known and not set(name.split(":")) <= known):  # SGLang's base:adapter
            offer = client.without_key(", ".join([*cards, *by_file][:_MOST_NAMES_SHOWN]))
            problem = "does not list the model that is named" if name else "does not serve exactly one model"
            raise InputError(
                f"{address.host} {problem}. Set `model.{setting}`{f' to one of {printable(offer)}' * bool(offer)}."
            )
        card: Any = cards.get(name) or next(iter(cards.values()), {})
        meta = card.get("meta") or {}
        scales = {
            each["id"]: float(each["id"] == by_file[name]) if name in by_file else each["scale"] for each in adapters
        }
        return Server(
            client,
            name if name not in by_file else card.get("id", name),
            list(cards),
            card.get("parent"),
            settings["n_ctx"] if settings else card.get("max_model_len"),
            8 * meta["size"] / meta["n_params"] if meta.get("n_params") else None,
            properties.get("total_slots", 1) if settings else None,
            [{"id": number, "scale": 0.0 if bare else scale} for number, scale in scales.items()],
            is_ollama,
        )


def _own_route(client: Client, route: str) -> dict[str, Any]:
    """Asks for a route that only one kind of server has. A gateway may forbid or redirect what it does not know."""
    try:
        found = client.offered(f"{client.address.root}/{route}")
    except InputError:
        return {}
    return found if isinstance(found, dict) else {}
