"""Samples text from a target, for a student that is given none."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.models.decoding import Decoding
from pandora_audit.models.evidence import ModelPair
from pandora_audit.models.interface import Generating
from pandora_audit.records.record import Record
from pandora_audit.records.survey import FEWEST_TEMPLATE_ROWS, TEMPLATE_SHARE
from pandora_audit.records.tokens import Tokens
from pandora_audit.stats.estimate import Ints

_SAMPLER = Decoding(repetition_penalty=1, temperature=1, top_k=512, top_p=1, typical_p=1)
_LONGEST_GENERATED = 512


def generated(models: ModelPair, members: Sequence[Tokens], rows: int) -> tuple[list[Record], list[Tokens]]:
    """Samples the target after the openings that many members share, for as long as members go on."""
    target, rng = models.target, np.random.default_rng(models.seed)
    if not isinstance(target, Generating):
        raise InputError(f"We cannot sample from {target.name}. Give other text with --text.")
    openings = _common_openings([each.sequence for each in members])
    chosen = rng.integers(len(members), size=rows).tolist()
    prefixes = [openings[index] for index in chosen]
    longest = min(models.context_length or _LONGEST_GENERATED, _LONGEST_GENERATED + max(map(len, prefixes)))
    lengths = [max(1, min(len(members[index].sequence), longest) - len(openings[index])) for index in chosen]
    found: dict[int, Tokens] = {}
    for row, drawn in target.generate(_SAMPLER, prefixes, lengths, 1, rng):
        ids = np.concatenate([prefixes[row], drawn[0]])
        found[row] = Tokens.continuing(ids[:1], ids[1:])
        models.workspace.progress("Generating text", len(found), rows)
    tokens = [found[row] for row in range(rows)]
    texts = target.tokenizer.batch_decode([each.ids.tolist() for each in tokens], skip_special_tokens=True)
    return [Record("generated", row, "text", {"text": text}) for row, text in enumerate(texts, 1)], tokens


def _common_openings(sequences: Sequence[Ints]) -> list[Ints]:
    """Returns each sequence's first token, and then as many more as a template's worth of the others begin with."""
    lengths, many = [1] * len(sequences), max(TEMPLATE_SHARE * len(sequences), FEWEST_TEMPLATE_ROWS)
    growing = list(range(len(sequences)))
    while starts := {
        row: sequences[row][: lengths[row] + 1].tobytes() for row in growing if len(sequences[row]) > lengths[row] + 1
    }:
        counts = Counter(starts.values())
        growing = [row for row, start in starts.items() if counts[start] >= many]
        for row in growing:
            lengths[row] += 1
    return [ids[:length] for ids, length in zip(sequences, lengths, strict=True)]
