"""What a verdict covers, and what it does not."""

from pandora_audit.gates.wording import counted, whole_percent
from pandora_audit.reports.schema import Findings


def coverage_lines(target: Findings) -> list[str]:
    """Returns two lines: the shares of rows, tokens and changed weights that were examined, and what was not."""
    coverage, members = target.coverage, target.members
    if coverage is None:
        return []
    rows = members.read - members.empty
    weights = max((each.weights_read or 0.0 for each in target.attacks.values()), default=0.0)
    examined = (
        f"Examined {whole_percent(coverage.rows / rows)} of the rows ({coverage.rows:,} of {rows:,}), "
        f"{whole_percent(coverage.tokens)} of their tokens and {whole_percent(weights)} of the changed weights."
    )
    recital, secrets = target.worst_extraction, target.secrets
    untried, repeated = (recital.too_short, recital.repeated_not_tried) if recital else (0, 0)
    secrets_left = secrets.not_tried if secrets else 0
    gaps = {
        "rows outside the random sample": members.sampled < members.distinct,
        "rows with no token to score": members.unusable and coverage.rows < rows,
        "prompts, which the recipe says carried no loss": coverage.prompt_tokens,
        "the text on which it was distilled": target.distilled,
        "tokens past the cut-off": coverage.cut_tokens,
        "tokens that the base lacks": target.recipe.tokens_new_to_base,
        f"the fields {', '.join(coverage.fields_left_out)}": coverage.fields_left_out,
        "the other changed weights" if weights else "the weights": weights < 1,
        "membership": not target.attacks,
        "extraction": not target.extraction,
        "stretches past a record's first": recital
        and all(each.window == "start" for each in target.extraction.values()),
        f"extraction of {counted(untried, 'row')} with too little to try": untried,
        f"up to {counted(repeated, 'less repeated row or passage', 'less repeated rows and passages')}": repeated
        and members.sampled < members.distinct,
        "secrets": not secrets,
        f"{secrets_left:,} of the secrets": secrets_left,
        "whether the base is the one that the adapter names, which was not found": not coverage.base_verified,
        **dict.fromkeys(coverage.hidden_by_server, True),
    }
    return [examined, f"Not examined: {'; '.join(gap for gap, found in gaps.items() if found) or 'none of these'}."]
