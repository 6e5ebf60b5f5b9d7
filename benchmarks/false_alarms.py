"""How often stretches and secrets of rows that a model never saw are said to be recited.

A small model is fine-tuned on half of each file, and then audited with the other half as its members. Real files
repeat themselves, so a hit is a false alarm only if what was recited stands nowhere in the half that was trained on.
"""

import argparse
import random
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.measuring import header, quieten, row
from examples.finetune import finetune
from pandora_audit import Audit, Records
from pandora_audit.audit.explanation import explain
from pandora_audit.records.recipe import Recipe

TOKENS = 128


def squeezed(text):
    return "".join(filter(str.isalnum, text.casefold()))


def explained(audit, name):
    return explain(audit, [each for each in audit.prepared.sample.members.records if each.name == name])


def recited_stretch(audit, name):
    [shown] = explained(audit, name).rows
    return shown.recovery.suffix


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--model", default="EleutherAI/pythia-14m")
parser.add_argument("--show", action="store_true", help="print what was recited, for public data")
parser.add_argument("--records", type=int, default=800, help="at most, in each half")
args = parser.parse_args()
quieten()
tokenizer = AutoTokenizer.from_pretrained(args.model)
header("File", "Rows tried", "With a stretch recited", "False alarms", "Secrets tried", "Recited", "False alarms")
for file in args.files:
    texts = list(dict.fromkeys(record.full_text for record in Records(file, recipe=Recipe(ignore=["note"]))))
    texts = random.Random(0).sample(texts, min(len(texts), 2 * args.records))
    texts = list(dict.fromkeys(tokenizer.batch_decode([ids[:TOKENS] for ids in tokenizer(texts)["input_ids"]])))
    with tempfile.TemporaryDirectory() as folder:
        finetune(args.model, texts[::2], Path(folder), rank=None, epochs=2, learning_rate=2e-4, batch_size=8)
        audit = Audit(folder, args.model, texts[1::2], data={"max_length": 2 * TOKENS}, cache=False)
        attempts, secrets = audit.extraction().members, audit.secrets()
        stretches = [recited_stretch(audit, each.name) for each in attempts if each.extracted]
        values = list({found.value for leak in secrets.leaks for found in explained(audit, leak.rows[0]).secrets})
    trained = squeezed(" ".join(texts[::2]))
    false = [[text for text in found if squeezed(text) not in trained] for found in (stretches, values)]
    row(file.name, len(attempts), len(stretches), len(false[0]), secrets.tried, secrets.recited, len(false[1]))
    if args.show:
        print(stretches, values, false, sep="\n")
