"""A loopback stand-in for vLLM's OpenAI-style server, on a transformers model. It can also play Ollama or a chat API.

It follows vllm/entrypoints/openai/completion/serving.py as of October 2026. Each of `FAULTS` is a way in which a real
server has been seen, or reported, to mislead.
"""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

FAULTS = (
    "ignores echo", "shifts by one", "serves the base", "returns logits", "adds a BOS", "cuts at top-k",
    "depends on order", "accepts any model", "answers as another", "applies the template", "samples",
)  # fmt: skip


class StandIn:
    def __init__(self, models, tokenizer, *, kind="vllm", fault=None, latency=0.0, key=None):
        """`models` are by name. The one named "base", if any, is the parent of the others."""
        assert fault in (None, *FAULTS)
        self.models, self.tokenizer, self.kind, self.fault = models, tokenizer, kind, fault
        self.latency, self.key = latency, key
        self.intercept = lambda body: None
        """Called with each POST. It may return a status, a reply and headers, to be sent in place of the real ones."""
        self.posts, self.in_flight, self.most_in_flight = [], 0, 0
        self._lock = threading.Lock()

    def answer(self, path, body):
        if body is None:
            return self._listing(path)
        with self._lock:
            self.posts.append(body)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        time.sleep(self.latency)
        with self._lock, torch.no_grad():
            self.in_flight -= 1
            return self.intercept(body) or self._reply(path, body)

    def _listing(self, path):
        if path == "/api/tags" and self.kind == "ollama":
            return 200, {"models": [{"name": name} for name in self.models]}
        parents = {name: "base" if "base" in self.models and name != "base" else None for name in self.models}
        cards = [{"id": name, "parent": parent, "max_model_len": 256} for name, parent in parents.items()]
        return (200, {"object": "list", "data": cards}) if path == "/v1/models" else (404, {})

    def _reply(self, path, body):
        name = body.get("model")
        if name not in self.models and self.fault != "accepts any model":
            return 404, {"error": {"message": f"The model `{name}` does not exist."}}
        model = self.models.get("base" if self.fault == "serves the base" else name, self.models.get("tuned"))
        reply = {"model": "another" if self.fault == "answers as another" else name}
        if path == "/v1/chat/completions":
            text, _ = self._written(model, self._templated(body["messages"]), min(body["max_tokens"], 48))
            return 200, reply | {"choices": [{"message": {"role": "assistant", "content": text}}]}
        if path == "/api/generate" and self.kind == "ollama":
            ids = self._ids(body["prompt"], template=not body.get("raw"))
            return 200, reply | {"response": self._written(model, ids, body["options"]["num_predict"])[0]}
        if path != "/v1/completions" or self.kind == "chat":
            return 404, {}
        ids = self._ids(body["prompt"], template=self.kind == "ollama" or self.fault == "applies the template")
        text, new = self._written(model, ids, body["max_tokens"])
        choice = {"index": 0, "text": text, "logprobs": None}
        if body.get("echo") and self.kind == "vllm" and self.fault != "ignores echo":
            choice["logprobs"] = self._log_probs(model, ids + new, body.get("return_tokens_as_token_ids"))
        return 200, reply | {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}

    def _templated(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def _ids(self, prompt, *, template):
        if not isinstance(prompt, str):
            return [self.tokenizer.bos_token_id] * (self.fault == "adds a BOS") + prompt
        return (
            self._templated([{"role": "user", "content": prompt}]) if template else self.tokenizer(prompt)["input_ids"]
        )

    def _written(self, model, ids, count):
        new = []
        while len(new) < count and self.tokenizer.eos_token_id not in new:
            logits = model(input_ids=torch.tensor([ids + new])).logits[0, -1]
            new.append(int(logits.softmax(0).multinomial(1) if self.fault == "samples" else logits.argmax()))
        return self.tokenizer.decode(new, skip_special_tokens=True), new

    def _log_probs(self, model, ids, as_ids):
        logits = model(input_ids=torch.tensor([ids])).logits[0]
        if self.fault == "cuts at top-k":
            logits = logits.masked_fill(logits < logits.topk(20).values[:, -1:], -torch.inf)
        if self.fault == "depends on order":
            logits = logits * (1 + 0.3 * (len(self.posts) % 3))
        rows = (logits if self.fault == "returns logits" else logits.log_softmax(1)).clamp(min=-9999)
        rows = rows[1:] if self.fault == "shifts by one" else rows[:-1]
        own, (best, rivals) = rows[range(len(rows)), ids[1:]].tolist(), (each.tolist() for each in rows.max(1))

        def written(token):
            return f"token_id:{token}" if as_ids else self.tokenizer.decode([token])

        tops = [
            {written(token): value, written(rival): top}
            for token, value, rival, top in zip(ids[1:], own, rivals, best, strict=True)
        ]
        return {"tokens": list(map(written, ids)), "token_logprobs": [None, *own], "top_logprobs": [None, *tops]}

    @contextmanager
    def serving(self):
        """Yields its URL."""
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def respond(self):
                content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                allowed = stand_in.key is None or self.headers.get("Authorization") == f"Bearer {stand_in.key}"
                found = stand_in.answer(self.path, json.loads(content) if content else None) if allowed else (401, {})
                status, reply, headers = (*found, {})[:3]
                self.close_connection = status is None  # as when the server dies
                if status:
                    self.send_response(status)
                    for name, value in (
                        headers | {"Content-Length": len(content := json.dumps(reply).encode())}
                    ).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(content)

            do_GET = do_POST = respond  # noqa: N815

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        with Server(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/v1"
            finally:
                server.shutdown()
