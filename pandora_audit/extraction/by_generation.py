"""Finds the stretches that a model recites when it only writes text, in as few requests as possible."""

from collections.abc import Sequence

import numpy as np

from pandora_audit.extraction.novelty import Novelty
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.stretches import all_stretches
from pandora_audit.extraction.windows import find_windows
from pandora_audit.models.evidence import Evidence, ModelPair
from pandora_audit.records.tokens import Tokens
from pandora_audit.stats.estimate import Ints


def prompted(evidence: Evidence, novelty: Sequence[Novelty] | None, options: ExtractionOptions) -> Evidence:
    """Returns the evidence with enough first choices to decide each stretch or, with no `novelty`, each window."""
    if novelty is not None:
        found = all_stretches(evidence, novelty, options.suffix_tokens)
        spans = found.records, found.starts, found.ends
    else:
        windows = find_windows(evidence.tokens, evidence.selection, options.prefix_tokens, options.suffix_tokens)
        records, starts, ends = (
            np.array([(each.record, each.start, len(each.ids)) for each in windows], int).reshape(-1, 3).T
        )
        spans = records, starts, ends
    asking = _telling_positions(evidence.models, evidence.tokens, *spans)
    return evidence.models.evidence(evidence.tokens, evidence.selection, asking)


def _telling_positions(
    models: ModelPair, tokens: Sequence[Tokens], records: Ints, starts: Ints, ends: Ints
) -> list[Ints]:
    """Returns, for each record, positions whose first choices settle whether any of its stretches is recited.

    One wrong token rules out every stretch that holds it. So each round asks, of the open stretch that ends first,
    about the last token that is not known yet. A record is done once no stretch is open, or one is known to be right.
    """
    asked: list[list[int]] = [[] for _ in tokens]
    order = np.lexsort((ends, records))
    parts = np.split(np.stack([starts, ends], 1)[order], np.searchsorted(records[order], np.arange(1, len(tokens))))
    still_open, total = {record: own for record, own in enumerate(parts) if len(own)}, len(starts)
    while still_open:
        unknown = {
            record: next((at for at in range(own[0, 1] - 1, own[0, 0] - 1, -1) if at not in asked[record]), None)
            for record, own in still_open.items()
        }
        questions = {record: at for record, at in unknown.items() if at is not None}
        answers = models.first_choices([tokens[record].sequence for record in questions], list(questions.values()))
        left = {}
        for (record, at), answer in zip(questions.items(), answers, strict=True):
            asked[record].append(at)
            own = still_open[record]
            left[record] = own if answer.correct[0] else own[(at < own[:, 0]) | (at >= own[:, 1])]
        still_open = {record: own for record, own in left.items() if len(own)}
        models.workspace.progress(f"Prompting {models.target.name}", total - sum(map(len, still_open.values())), total)
    return [np.array(sorted(each), np.int64) for each in asked]
