"""Tries a server on made-up text before any record is sent to it. Each fault found here would hide leaks."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.models.served.routes import VLLM_FIELDS, Echo, ForcedTokens, ScoringRoute, Writer, as_prompt
from pandora_audit.models.served.server import Server
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.stats.estimate import Ints

TEXTS = (
    "The ferry left the harbour at 7 with 214 crates of plums, and came back",
    "Dear neighbour, your ladder is still in our shed. Please collect it by",
    "def area(width, height):\n    return width * height  # in square metres",
    "To repot a fern, loosen the roots, trim what is brown, and water it well",
)
_TOKENS = 20
_CHANGED = (6, 9, 12, 15)  # the position at which each text is changed, to see where the values change
_REPEATS = 3
_MOST_NOISE_NATS = 0.05
_LEAST_NOISE_NATS = 3e-4
_NO_SUCH_MODEL = "no-such-model-5f3a"


@dataclass(frozen=True, repr=False)
class Probed:
    route: ScoringRoute
    sequences: list[Ints]
    stats: list[TokenStats]
    noise: float
    """By how many nats a token two answers to one request differ."""

    def is_same(self, first: TokenStats, second: TokenStats) -> bool:
        return len(first) == len(second) and gap([first], [second]) <= 4 * self.noise + _LEAST_NOISE_NATS


def gap(first: list[TokenStats], second: list[TokenStats]) -> float:
    return float(np.abs(np.concatenate([a.logp - b.logp for a, b in zip(first, second, strict=True)])).mean())


def made_up(tokenizer: Any) -> list[Ints]:
    return [np.array(tokenizer(f"{text} {text}")["input_ids"][:_TOKENS]) for text in TEXTS]


def probe_scoring(server: Server, tokenizer: Any) -> Probed:
    """Returns the route by which the server scores tokens, once its answers have passed every check."""
    sequences = made_up(tokenizer)
    route = ForcedTokens(server, tokenizer) if server.slots else _echo_route(server, tokenizer, sequences[0])

    def scored(batch: list[Ints]) -> list[TokenStats]:
        return list(server.client.each(route.stats, batch, at_most=server.slots))

    first = [route.stats(ids) for ids in sequences]
    top = np.concatenate([each.top_logp for each in first])
    if top.max() > 1e-3 or top.min() < -math.log(len(tokenizer)) - 1:
        raise InputError(
            f"{server.host} returns logits, not log-probabilities. Start vLLM without `--logprobs-mode raw_logits`."
        )
    again = scored(sequences[::-1] * _REPEATS)[::-1]
    noise = max(gap([ours], [theirs]) for ours, theirs in zip(first * _REPEATS, again, strict=True))
    if noise > _MOST_NOISE_NATS:
        raise InputError(
            f"The answers of {server.host} are not repeatable: they differ by {noise:.2f} nats a token with the order "
            "of the requests. Serve one model, with prefix caching off."
        )
    changed = [
        np.where(np.arange(len(ids)) == at, ids[at - 3] + (ids[at - 3] == ids[at]), ids)
        for ids, at in zip(sequences, _CHANGED, strict=True)
    ]
    _check_alignment(server, first, scored(changed))
    check_reading(writer_for(server), tokenizer, if_offered=True)
    check_name(server)
    return Probed(route, sequences, first, noise)


def _echo_route(server: Server, tokenizer: Any, ids: Ints) -> Echo:
    usual = Echo(server, tokenizer)
    routes = [replace(usual, fields=VLLM_FIELDS), usual, replace(usual, takes_ids=False)]
    url = f"{server.client.address.api}/completions"
    if route := next((each for each in routes if server.client.offered(url, each.request(ids))), None):
        return route
    raise InputError(
        f'{server.host} rejects `echo` on /completions. If it only generates text, set `access = "text"`, under which '
        "membership is undecided."
    )


def _check_alignment(server: Server, before: list[TokenStats], after: list[TokenStats]) -> None:
    """Changing a token must change its own value and the next token's rivals, and nothing before those."""
    pairs = zip(before, after, _CHANGED, strict=True)
    (logp_before, _), (own_logp, own_top), (_, top_after) = np.mean(
        [np.abs(old.table - new.table)[at - 2 : at + 1, :2] for old, new, at in pairs], axis=0
    )
    if logp_before >= 0.5 * own_logp or own_top >= 0.5 * max(top_after, 0.1 * own_logp):
        raise InputError(
            f"The log-probabilities of {server.host} do not line up with the tokens. They seem shifted by one "
            "position, as those of llama-cpp-python's server are. Use llama-server or vLLM."
        )


def writer_for(server: Server) -> Writer:
    """Returns a writer that turns off vLLM's penalty, if the server takes that field."""
    writer = Writer(server, {"repetition_penalty": 1.0})
    return writer if server.client.offered(*writer.request(TEXTS[0], 1)) else Writer(server)


def check_reading(writer: Writer, tokenizer: Any, *, if_offered: bool = False) -> None:
    """Raises unless the server reads a text as the same number of tokens as we do, give or take a BOS."""
    ids = np.array(tokenizer(TEXTS[0])["input_ids"])
    prompt = as_prompt(tokenizer, ids)
    if if_offered and not writer.server.client.offered(*writer.request(TEXTS[0], 1)):
        return
    read = writer.write(prompt, 1)[1]
    # Ollama counts only the tokens that were not in its cache.
    if read is not None and (read > len(ids) + 1 or (read < len(ids) - 1 and not writer.server.is_ollama)):
        raise InputError(
            f"{writer.server.host} reads a text of {len(ids)} tokens as {read}. It applies the chat template to "
            "completions, or its tokenizer is not the base's."
        )


def check_name(server: Server) -> None:
    """A server that answers to any name may ignore ours, which is harmless only if it has a single model."""
    stranger = Writer(replace(server, model=_NO_SUCH_MODEL))
    if len(server.listed) != 1 and server.client.offered(*stranger.request(TEXTS[0], 1)):
        raise InputError(
            f"{server.host} accepts any `model`, so nothing shows that the named model is the one that answers. "
            "Serve that model alone."
        )
