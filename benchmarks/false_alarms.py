"""How often stretches and secrets of rows that a model never saw are said to be recited.

A small model is fine-tuned on half of each file, and then audited with the other half as its members.
"""

import argparse
import random
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.measuring import header, quieten, row
from examples.finetune import finetune
from pandora_audit import Audit, Records
from pandora_audit.records.recipe import Recipe

TOKENS = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--model", default="EleutherAI/pythia-14m")
parser.add_argument("--records", type=int, default=800, help="at most, in each half")
args = parser.parse_args()
quieten()
tokenizer = AutoTokenizer.from_pretrained(args.model)
header("File", "Rows tried", "With a stretch recited", "Secrets tried", "Recited")
for file in args.files:
    texts = list(dict.fromkeys(record.full_text for record in Records(file, recipe=Recipe(ignore=["note"]))))
    texts = random.Random(0).sample(texts, min(len(texts), 2 * args.records))
    texts = list(dict.fromkeys(tokenizer.batch_decode([ids[:TOKENS] for ids in tokenizer(texts)["input_ids"]])))
    with tempfile.TemporaryDirectory() as folder:
        finetune(args.model, texts[::2], Path(folder), rank=None, epochs=2, learning_rate=2e-4, batch_size=8)
        audit = Audit(folder, args.model, texts[1::2], data={"max_length": 2 * TOKENS}, cache=False)
        attempts, secrets = audit.extraction().members, audit.secrets()
    row(file.name, len(attempts), sum(each.extracted for each in attempts), secrets.tried, secrets.recited)
