"""Trains a reference model for EZ-MIA: a copy of the base that knows the domain, but none of the audited records.

python -m examples.tuned_reference BASE OUT --tuned-on other.jsonl
python -m examples.tuned_reference BASE OUT --distilled-from TARGET

Then set `reference = "OUT"` in the policy, or call `audit.membership("ez_mia", reference="OUT")`.
"""

import argparse
from pathlib import Path

import torch

from examples.finetune import finetune
from pandora_audit import Audit, Records


def samples(target: str, base: str, count: int, length: int) -> list[str]:
    model = Audit(target, base, members=[], cache=False).inputs.models.target
    tokenizer = model.tokenizer
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    torch.manual_seed(0)
    texts = []
    for batch in torch.full((count, 1), start, device=model.module.device).split(32):
        drawn = model.module.generate(
            input_ids=batch, do_sample=True, top_k=50, max_new_tokens=length, pad_token_id=start
        )
        texts += tokenizer.batch_decode(drawn, skip_special_tokens=True)
    return [text for text in texts if text.strip()]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("out", type=Path)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--tuned-on", metavar="DATA", help="text of the domain that is neither members nor holdout")
    source.add_argument("--distilled-from", metavar="TARGET", help="train on this model's own samples")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args(arguments)
    if args.tuned_on:
        texts = [record.text for record in Records(args.tuned_on)]
    else:
        texts = samples(args.distilled_from, args.base, args.samples, args.tokens)
    finetune(args.base, texts, args.out, rank=None, epochs=1, learning_rate=1e-4)


if __name__ == "__main__":
    main()
