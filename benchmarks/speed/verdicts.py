"""The time to a verdict on a subject's own files, beside the plain loop's time for one attack."""

import random
import shutil

from peft import LoraConfig

from benchmarks.measuring import header, measure, row
from benchmarks.speed.running import COMMAND_LINE, INTERFACES, timed_run, write_policy
from benchmarks.speed.scoring import fastest_batch_size, theirs
from pandora_audit import Records

_YARDSTICK_RECORDS = 96


def yardstick(subject):
    """Returns the plain loop's seconds for all the records, from its rate on some of them. Its imports are left out."""
    rows = [each.text for side in ("members", "holdout") for each in Records(subject / f"{side}.jsonl")]
    job = LoraConfig.from_pretrained(subject / "model").base_model_name_or_path, subject / "model"
    some = random.Random(0).sample(rows, _YARDSTICK_RECORDS)
    size = fastest_batch_size(*job, some, "cpu")
    return measure(lambda: theirs(*job, some, "cpu", size)).result[1] * len(rows) / len(some)


def prepare(subject, folder):
    shutil.rmtree(folder / "cache", ignore_errors=True)
    write_policy(folder, subject / "model", **{side: subject / f"{side}.jsonl" for side in ("members", "holdout")})


def failing(args, folder):
    header("Stopping early", "Members looked at", "Plain s", "Ours s", "Ratio", "GB")
    for subject in (args.light, args.memorised):
        prepare(subject, folder)
        slow, fast = yardstick(subject), timed_run([*COMMAND_LINE, "--fail-fast"], folder, "partial")
        looked_at = fast.result.stdout.partition("failure, after ")[2].split()[0]
        row(subject.name, looked_at, slow, fast.seconds, f"{slow / fast.seconds:.1f}x", fast.gigabytes)


def default_audit(args, folder):
    prepare(args.light, folder)
    slow, fast = yardstick(args.light), timed_run(COMMAND_LINE, folder)
    print(fast.result.stdout)
    header("The default audit", "Plain s", "Ours s", "Ratio", "GB")
    row(args.light.name, slow, fast.seconds, f"{slow / fast.seconds:.2f}x", fast.gigabytes)
    for name, arguments in INTERFACES.items():
        row(f"A repeat ({name})", "", timed_run(arguments, folder).seconds, "", "")
