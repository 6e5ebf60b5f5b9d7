"""A model that implements only the scoring protocol: it counts which byte follows which."""

from collections import Counter, defaultdict

import numpy as np

from pandora_audit import TokenStats
from pandora_audit.models.interface import Scoring
from pandora_audit.support.files import digest


class ByteTokenizer:
    bos_token = eos_token = chat_template = None

    def __len__(self):
        return 256

    def __call__(self, text, **_):
        return {"input_ids": list(text.encode())}

    def batch_decode(self, sequences):
        return [bytes(ids).decode(errors="replace") for ids in sequences]


class Ngram(Scoring):
    name, tokenizer = "an n-gram model", ByteTokenizer()

    def __init__(self, texts, order):
        self.texts, self.order, self.counts = texts, order, defaultdict(Counter)
        for text in map(str.encode, texts):
            for at in range(1, len(text)):
                self.counts[text[max(0, at - order) : at]][text[at]] += 1

    def fingerprint(self, cache):
        return digest(self.texts, self.order)

    def score(self, sequences):
        for index, ids in enumerate(sequences):
            text = bytes(ids.tolist())
            seen = [self.counts[text[max(0, at - self.order) : at]] for at in range(1, len(text))]
            rows = [
                (own[byte], max(own.values(), default=1), own.total()) for own, byte in zip(seen, text[1:], strict=True)
            ]
            true, top, total = np.array(rows).T
            yield (
                index,
                TokenStats.of(
                    logp=np.log((true + 0.01) / (total + 2.56)), top_logp=np.log((top + 0.01) / (total + 2.56))
                ),
            )
