"""The parts whose cost follows the size of the data or the width of a layer, on synthetic input."""

import io
import json
import random
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial

import numpy as np

from benchmarks.measuring import header, measure, row
from pandora_audit import Records
from pandora_audit.cli.auditing import run_gates
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.sample import draw
from pandora_audit.records.secrets import SecretOptions
from pandora_audit.records.survey import survey

COLUMNS = "Work", "Seconds", "GB"


def reading(args, folder):
    """Rows of 1 KB, each spliced from ten stretches of the corpus."""
    text, rng = " ".join(record.text for record in Records(args.corpora / "wikitext.jsonl")), random.Random(0)

    def write(name, count):
        with (folder / name).open("w") as file:
            for _ in range(count):
                starts = [rng.randrange(len(text) - 100) for _ in range(10)]
                file.write(json.dumps({"text": "".join(text[start : start + 100] for start in starts)}) + "\n")
        return Records(folder / name)

    header(*COLUMNS)
    holdout = write("holdout.jsonl", 1000)
    for count in (100_000, 1_000_000):
        members = write("members.jsonl", count)
        limits = {"max_members": 2000, "max_holdout": 2000, "seed": 0}
        found = measure(partial(draw, members, holdout, Recipe(), **limits))
        size = (folder / "members.jsonl").stat().st_size / 1e9
        row(f"Sample and check {count:,} rows ({size:.1f} GB)", found.seconds, found.gigabytes)


def surveying(args, folder):
    """Rows of 0.5 KB, each with three stretches of the corpus, a customer's number and address, and a new code."""
    text, rng = " ".join(record.text for record in Records(args.corpora / "wikitext.jsonl")), random.Random(0)
    header(*COLUMNS)
    for count in (100_000, 1_000_000):
        with (folder / "members.jsonl").open("w") as file:
            for _ in range(count):
                starts, customer = [rng.randrange(len(text) - 140) for _ in range(3)], rng.randrange(count // 5)
                details = f"account {customer * 7919 + 10**9}, c{customer}@example.com, {rng.getrandbits(64):x}"
                words = " ".join([*(text[start : start + 140] for start in starts), details])
                file.write(json.dumps({"text": words, "customer_id": customer}) + "\n")
        members = Records(folder / "members.jsonl")
        found = measure(partial(survey, members, Recipe(), [], SecretOptions(), None, probe_repeated=100, seed=0))
        secrets = len(found.result.secrets[None][0])
        row(f"Count {secrets:,} secrets and the passages of {count:,} rows", found.seconds, found.gigabytes)


def tracing(args, folder):
    """The widest layer of a 7B model, at rank 16."""
    import torch

    from pandora_audit.attacks.gradient_store import GradientStore
    from pandora_audit.attacks.trace import compare
    from pandora_audit.models.kernels import product

    def work():
        slabs = GradientStore([torch.randn(16, 14_336)])
        for _ in range(500):
            slabs.add([torch.randn(8, 16, 14_336)])
        return compare(slabs, np.arange(4000), 4000, 2500, product)

    header(*COLUMNS)
    found = measure(work)
    row("Comparing gradients in update_trace: 4,000 records, 14,336 outputs", found.seconds, found.gigabytes)


def gate_silently(run, folder):
    with redirect_stdout(io.StringIO()):
        run_gates(run, folder)


def reporting(args, folder):
    """What runs the model, which is a tiny one, comes first and is not timed."""
    from pandora_audit.run.policy import Flags
    from pandora_audit.run.run import Run
    from tests import tiny

    models = [tiny.save(tiny.model(seed=seed), folder / str(seed)) for seed in (0, 1)]
    sides = [tiny.write_rows(folder / f"{seed}.jsonl", tiny.texts(10_000, seed)) for seed in (2, 3)]
    (folder / "pandora-audit.toml").write_text('max_members = 10000\naccess = "logits"\n')
    run = Run(Flags(folder, targets=models[:1], base=models[1], members=sides[:1], holdout=sides[1:], cache=False))
    run.audit("0").cohort()
    run.audit("0").extraction()
    run.audit("0").secrets()
    header(*COLUMNS)
    found = measure(partial(gate_silently, run, folder / "report"))
    row("Nine attacks, health checks, bounds and report: 20,000 records", found.seconds, found.gigabytes)


def idling(args, folder):
    (folder / "test_other.py").write_text("def test_other(): pass")
    run = partial(subprocess.run, cwd=folder, capture_output=True, check=True)
    commands = [
        [sys.executable, "-m", "pytest", "test_other.py", *off] for off in ([], ["-p", "no:pytest_pandora_audit"])
    ]
    ours, without = np.median(
        [[measure(partial(run, command)).seconds for command in commands] for _ in range(21)], axis=0
    )
    header(*COLUMNS)
    row("Added to an unrelated pytest run", f"{ours - without:.3f}", "")
