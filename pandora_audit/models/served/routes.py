"""The requests by which each kind of server gives log-probabilities, or writes on greedily."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.models.served.server import Server
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.stats.estimate import Ints

VLLM_FIELDS = {"return_tokens_as_token_ids": True, "repetition_penalty": 1.0}
"""With texts for keys, two tokens can share an entry. And vLLM takes its default penalty from the checkpoint."""

_FLOOR = -9999
_FORCE = 1000
_FIRST_FEW = 256
_OLLAMA_CONTEXT = 4096
_TRY_TEXT = 'Serve the model with vLLM or llama-server, or set `access = "text"`, under which membership is undecided.'


class ScoringRoute(Protocol):
    def stats(self, ids: Ints) -> TokenStats: ...


def as_prompt(tokenizer: Any, ids: Ints) -> str:
    """Returns the text of these tokens, without the BOS that a server puts before a text of its own accord."""
    adds_bos = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    own = ids[int(adds_bos and ids[0] == tokenizer.bos_token_id) :]
    return str(tokenizer.decode(own.tolist(), clean_up_tokenization_spaces=False))


def checked_reply(server: Server, reply: dict[str, Any]) -> dict[str, Any]:
    """Returns an OpenAI-style reply, if it comes from the model that was asked."""
    if server.slots is None and reply.get("model", server.model) != server.model:
        raise InputError(f"{server.host} answers from another model than the one that is named in the request.")
    return reply


@dataclass(frozen=True, repr=False)
class Echo:
    """`/completions` with `echo`, as vLLM, SGLang and Fireworks have it."""

    server: Server
    tokenizer: Any
    takes_ids: bool = True
    fields: dict[str, Any] = field(default_factory=dict)

    def request(self, ids: Ints) -> dict[str, Any]:
        prompt = ids.tolist() if self.takes_ids else as_prompt(self.tokenizer, ids)
        # SGLang drops the prompt's values at `logprobs: 0`, and some servers refuse `max_tokens: 0`.
        asked = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        return {"model": self.server.model, **asked, **self.fields}

    def stats(self, ids: Ints) -> TokenStats:
        client, host = self.server.client, self.server.host
        with client.reading():
            reply = checked_reply(self.server, client.ask(f"{client.address.api}/completions", self.request(ids)))
            found = reply["choices"][0].get("logprobs") or {}
            values = found.get("token_logprobs") or []
            if len(values) <= 1:
                raise InputError(f"{host} ignores `echo`: it gives no log-probabilities of the prompt. {_TRY_TEXT}")
            read = (reply.get("usage") or {}).get("prompt_tokens", len(ids))
            if read != len(ids) or len(values) - len(ids) not in (0, 1):
                raise InputError(
                    f"{host} gave {len(values):,} log-probabilities and read {read:,} tokens, where {len(ids):,} were "
                    "sent. It adds a BOS or a chat template, cuts the prompt, or has another tokenizer than the base."
                )
            if values[0] is not None and values[0] != 0:
                raise InputError(f"{host} gives a value for the first token, so its values are shifted by one.")
            values, rivals = values[1 : len(ids)], found["top_logprobs"][1 : len(ids)]
            top = [max(value, *each.values()) for value, each in zip(values, rivals, strict=True)]
            return _table(host, values, top)


@dataclass(frozen=True, repr=False)
class ForcedTokens:
    """llama-server ignores `echo`, but reports a forced token's probability from before the bias: a request a token."""

    server: Server
    tokenizer: Any

    def stats(self, ids: Ints) -> TokenStats:
        with self.server.client.reading():
            values, top = zip(*(self._at(ids[:end].tolist(), int(ids[end])) for end in range(1, len(ids))), strict=True)
            return _table(self.server.host, values, top)

    def _at(self, prompt: list[int], token: int) -> tuple[float, float]:
        # It says nothing of a forced token that is part of a character. That one is looked up among the rivals.
        is_whole = "\ufffd" not in self.tokenizer.decode([token])
        forced = token if is_whole else self.tokenizer("a", add_special_tokens=False)["input_ids"][-1]
        for rivals in (1,) if is_whole else (_FIRST_FEW, 2 * len(self.tokenizer)):
            asked = {"prompt": prompt, "logit_bias": [[forced, _FORCE]], "n_probs": rivals, "n_predict": 1}
            asked |= {"response_fields": ["completion_probabilities", "tokens_evaluated"], "post_sampling_probs": False}
            reply = self.server.client.ask(
                f"{self.server.client.address.root}/completion", asked | _llama_fields(self.server)
            )
            [chosen] = reply["completion_probabilities"]
            by_id = {each["id"]: each["logprob"] for each in [chosen, *chosen["top_logprobs"]]}
            if token in by_id and reply["tokens_evaluated"] == len(prompt):
                return by_id[token], max(by_id.values())
        raise InputError(f"{self.server.host} did not score the token that was forced, or changed the prompt.")


def _llama_fields(server: Server) -> dict[str, Any]:
    neutral = {
        "temperature": 0,
        "repeat_penalty": 1.0,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "dry_multiplier": 0,
    }
    # Its store of prompts does not note which adapters were on, so the base could go on from the target's states.
    adapters = {"lora": server.adapters} if server.adapters else {}
    return {"model": server.model, "cache_prompt": not adapters, **neutral, **adapters}


def _table(host: str, values: Any, top: Any) -> TokenStats:
    logp, top_logp = np.array([values, top], np.float32)
    if not np.isfinite(logp).all() or logp.min() <= _FLOOR:
        raise InputError(
            f"{host} gives its floor of {_FLOOR}, or no number, for some tokens. It reports log-probabilities from "
            "after top-k or top-p. Start vLLM with `--logprobs-mode raw_logprobs`."
        )
    return TokenStats.of(logp=logp, top_logp=top_logp)


@dataclass(frozen=True, repr=False)
class Writer:
    """Greedy decoding after a text, with no template put around it."""

    server: Server
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def context_length(self) -> int | None:
        """Ollama cuts a longer prompt without a word."""
        return _OLLAMA_CONTEXT if self.server.is_ollama else self.server.context_length

    def request(self, prompt: str, tokens: int) -> tuple[str, dict[str, Any]]:
        server, address = self.server, self.server.client.address
        if server.is_ollama:  # its /v1/completions applies the chat template
            options = {"temperature": 0, "repeat_penalty": 1.0, "num_predict": tokens, "num_ctx": _OLLAMA_CONTEXT}
            asked = {"model": server.model, "prompt": prompt, "raw": True, "stream": False, "options": options}
            return f"{address.root}/api/generate", asked
        asked = {"model": server.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        return f"{address.api}/completions", asked | (_llama_fields(server) if server.slots else self.fields)

    def write(self, prompt: str, tokens: int) -> tuple[str, int | None]:
        """Returns the text, and how many tokens the server says that it read."""
        client = self.server.client
        with client.reading():
            url, asked = self.request(prompt, tokens)
            reply = client.offered(url, asked) if self.server.slots else client.ask(url, asked)
            if reply is None:  # llama-server fails where the model's bytes are no UTF-8, which no record's are
                if tokens > 1:
                    return self.write(prompt, tokens // 2)
                client.ask(url, asked | {"logit_bias": [["a", _FORCE]]})  # this raises if the cause was another
                return "\ufffd", None
            reply = checked_reply(self.server, reply)
            if self.server.is_ollama:
                return reply["response"] + "", reply.get("prompt_eval_count")
            return reply["choices"][0]["text"] + "", (reply.get("usage") or {}).get("prompt_tokens")
