"""Times every feature, beside the plain loop where there is one, in one run.

CORPORA holds wikitext.jsonl, support.jsonl, pile.jsonl, chat.jsonl and multilingual.jsonl. LIGHT and MEMORISED are
subject folders with a LoRA adapter on one base: one that recites nothing and one that recites most of its members.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measuring import alone
from benchmarks.speed import features, interfaces, scale, scoring, verdicts

USUAL = [
    scoring.scoring, verdicts.failing, verdicts.default_audit, interfaces.interfaces, features.extraction,
    features.gradients, features.features, scale.reading, scale.surveying, scale.tracing, scale.reporting, scale.idling,
]  # fmt: skip
PARTS = {part.__name__: part for part in USUAL}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpora", "light", "memorised"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", nargs="+", help="words that pick among the scoring inputs")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1600, 16_000], help="sizes of the scoring inputs")
    parser.add_argument("--records", type=int, nargs="+", default=[10, 100], help="sizes for the part features")
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 1000], help="sizes for the part interfaces")
    parser.add_argument("--device", default="cpu", help="for the part scoring")
    parser.add_argument("--dtype", default="float32", help="ours, for the part scoring; the plain loop stays in fp32")
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            alone(PARTS[name], args, Path(folder))


if __name__ == "__main__":
    main()
