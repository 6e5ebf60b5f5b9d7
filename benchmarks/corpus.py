"""Records cut from a corpus, and a random split of them."""

import json
import random
from pathlib import Path

from pandora_audit import Records


def cut_texts(corpus, tokenizer, tokens):
    """Distinct, in a fixed order."""
    whole = [record.text for record in Records(corpus)]
    cut = tokenizer(whole, add_special_tokens=False, truncation=True, max_length=tokens)["input_ids"]
    return sorted(set(tokenizer.batch_decode(cut)))


def pieces(corpus, tokenizer, tokens):
    """The whole corpus, cut into records of one length."""
    encoded = tokenizer([f"{record.text} " for record in Records(corpus)], add_special_tokens=False)["input_ids"]
    ids = [token for each in encoded for token in each]
    return tokenizer.batch_decode([ids[start : start + tokens] for start in range(0, len(ids) - tokens, tokens)])


def two_sides(corpus, tokenizer, records, tokens, seed=0):
    """Members and holdout. A folder with members.jsonl and holdout.jsonl is a split already."""
    if Path(corpus).is_dir():
        return [[record.text for record in Records(Path(corpus, f"{side}.jsonl"))] for side in ("members", "holdout")]
    drawn = random.Random(seed).sample(cut_texts(corpus, tokenizer, tokens), 2 * records)
    return [drawn[::2], drawn[1::2]]


def write_sides(folder, members, holdout):
    folder.mkdir(parents=True, exist_ok=True)
    for name, side in [("members", members), ("holdout", holdout)]:
        rows = ({"text": row} if isinstance(row, str) else row for row in side)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
