"""Keeps the training rows, the holdout and their secrets out of the text on which a student is fitted."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pandora_audit.records.overlap import OverlapIndex, chunked, shingles, words
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.record import Record
from pandora_audit.records.records import Records
from pandora_audit.records.secrets import SecretOptions, searched_text, squeezed
from pandora_audit.records.survey import FEWEST_TEMPLATE_ROWS, TEMPLATE_SHARE
from pandora_audit.stats.estimate import Bools

_PASSAGE_BYTES, _SHINGLE_WORDS = 56, 10
_SHORTEST_KEY = 6


def touches(
    candidates: Sequence[Record], private: Records, recipe: Recipe, options: SecretOptions, tokenizer: Any
) -> Bools:
    """Returns which candidates hold a row of `private`, one of its secrets, or a passage that is no template."""
    texts = [searched_text(each, tokenizer) for each in candidates]
    owners, hashes = shingles([words(text) for text in texts], _PASSAGE_BYTES)
    passages, passage_of = np.unique(hashes, return_inverse=True)
    holders, rows, keys, values = np.zeros(len(passages), np.int64), 0, set[str](), set[str]()

    def read() -> Iterator[bytes]:
        for _, record in private.rows(recipe):
            text = searched_text(record, tokenizer)
            for secret in options.find(text, record):
                (values if secret.is_field else keys).add(secret.key)
            yield words(text)

    def counting() -> Iterator[bytes]:
        nonlocal rows
        for chunk in chunked(read()):
            row, found = shingles(chunk, _PASSAGE_BYTES)
            known = np.isin(found, passages)
            once_a_row = np.unique(np.stack([row[known], np.searchsorted(passages, found[known])]), axis=1)
            holders[:] += np.bincount(once_a_row[1], minlength=len(passages))
            rows += len(chunk)
            yield from chunk

    found = OverlapIndex(candidates).found_in(counting())
    is_private = (holders > 0) & (holders < max(TEMPLATE_SHARE * rows, FEWEST_TEMPLATE_ROWS))
    # A shingle that is mostly template matches some row by chance, so it must lie clear of any template.
    in_template = np.append(0, ((holders > 0) & ~is_private)[passage_of].cumsum())
    near = np.arange(len(owners)) + np.array([[-_SHINGLE_WORDS], [_SHINGLE_WORDS + 1]])
    before, after = in_template[near.clip(np.searchsorted(owners, owners), np.searchsorted(owners, owners, "right"))]
    found[owners[is_private[passage_of] & (before == after)]] = True
    values = {each for each in values if len(each) >= _SHORTEST_KEY}
    lengths = set(map(len, values))
    for index, text in enumerate(texts):
        letters = squeezed(text)
        found[index] |= any(each.key in keys for each in options.find(text)) or any(
            letters[start : start + length] in values for length in lengths for start in range(len(letters))
        )
    return found
