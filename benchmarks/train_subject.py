"""Split a corpus at random, fine-tune a model on one side, and write a subject folder.

A subject holds `model/`, `members.jsonl`, `holdout.jsonl` and `training.json`.
"""

import argparse
import json
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.corpus import two_sides, write_sides
from examples.finetune import finetune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a `text` field")
    parser.add_argument("base")
    parser.add_argument("out", type=Path)
    parser.add_argument("--records", type=int, default=500, help="on each side")
    parser.add_argument("--tokens", type=int, default=96, help="records are cut to this length")
    parser.add_argument("--rank", type=int, help="of the LoRA adapter; leave it out to train every weight")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--swap", action="store_true", help="train on the other side of the same split")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.base)
    members, holdout = two_sides(args.corpus, tokenizer, args.records, args.tokens, args.seed)[
        :: -1 if args.swap else 1
    ]
    write_sides(args.out, members, holdout)
    finetune(
        args.base,
        members,
        args.out / "model",
        rank=args.rank,
        epochs=args.epochs,
        learning_rate=args.learning_rate,
        batch_size=args.batch_size,
        seed=args.seed,
    )
    (args.out / "training.json").write_text(json.dumps(vars(args), default=str, indent=1))


if __name__ == "__main__":
    main()
