"""Each feature through pytest, the command line and the library.

The model is tiny, so these are the times of all but its matrix products: imports, reading, searching and reporting.
"""

import random
import shutil
from contextlib import nullcontext

from benchmarks import llama_cpp, plain
from benchmarks.corpus import write_sides
from benchmarks.measuring import header, row
from benchmarks.speed.running import DEFAULT, INTERFACES, timed_run, write_policy
from benchmarks.stand_in import StandIn
from tests import tiny

_ROWS_A_PERSON = 5
_RECIPE = {"data.loss": "all", "data.max_length": 256}
_REMEDIES = {"clean": ["members.jsonl", "--out=clean.jsonl"], "distil": ["--text=other.jsonl", "--out=student"]}


def write_subject(folder, records):
    """Returns a base and its fine-tune on rows that each name a customer and their account number."""
    numbers = random.Random(0).sample(range(10**9, 10**10), 2 * records)
    rows = [
        {"customer_id": person, "text": f"{text} account {numbers[person]}"}
        for person, text in ((index // _ROWS_A_PERSON, text) for index, text in enumerate(tiny.texts(2 * records, 1)))
    ]
    write_sides(folder, rows[:records], rows[records:])
    tiny.write_rows(folder / "other.jsonl", tiny.texts(records, 2))
    tuned = tiny.train(tiny.model(), tiny.encode([each["text"] for each in rows[:records]]), epochs=3, rate=3e-3)
    return tiny.save(tiny.model(), folder / "base"), tiny.save(tuned, folder / "tuned")


def cases(base, tuned):
    """Yields each feature's name, a context that gives its target, and the rest of its policy."""
    by_row, tokenizer = {"base": base, "data.group": False}, tiny.tokenizer()
    yield "Default gates", nullcontext(tuned), by_row
    yield "Secrets alone", nullcontext(tuned), by_row | {"gates": DEFAULT[-1:]}
    yield "By person", nullcontext(tuned), {"base": base, "data.group": "customer_id"}
    files = [llama_cpp.write_gguf(plain.load(each), tokenizer, f"{each}.gguf") for each in (base, tuned)]
    yield "GGUF", nullcontext(files[1]), by_row | {"base": files[0]}
    yield "An endpoint", StandIn({"tuned": plain.load(tuned)}, tokenizer).serving(), by_row


def interfaces(args, folder):
    header("Feature", "Records a side", *(f"{name}: first s, repeat s" for name in INTERFACES), "Peak GB")
    for records in args.rows:
        here = folder / str(records)
        base, tuned = write_subject(here, records)
        for name, opening, policy in cases(base, tuned):
            with opening as target:
                write_policy(here, target, **_RECIPE, **policy)
                runs = [first_and_repeat(arguments, here) for arguments in INTERFACES.values()]
            seconds = (f"{first.seconds:.0f}, {repeat.seconds:.1f}" for first, repeat in runs)
            row(name, records, *seconds, max(first.gigabytes for first, _ in runs))
        write_policy(here, tuned, base=base, **{"data.group": False})
        for name, options in _REMEDIES.items():
            timed = timed_run(["-m", "pandora_audit", name, *options], here, "Wrote")
            row(f"`{name}`", records, "", f"{timed.seconds:.1f}", "", timed.gigabytes)


def first_and_repeat(arguments, folder):
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return timed_run(arguments, folder), timed_run(arguments, folder)
