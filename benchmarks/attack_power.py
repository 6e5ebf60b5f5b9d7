"""How strong each attack is on subject folders, as `benchmarks.train_subject` writes them."""

import argparse
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import plain
from benchmarks.measuring import attack_and_options, figures, header, measure, quieten, row
from pandora_audit import Audit, Records
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.stats.folds import cross_fit
from pandora_audit.stats.roc import Roc

TRAINED_TOKENS = 1024  # no subject was cut shorter than its records are


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", type=Path)
    parser.add_argument("--attacks", nargs="+", default=["strongest"], help='such as nn, or "nn features=jl"')
    parser.add_argument("--records", type=int, default=2000, help="at most, on each side")
    parser.add_argument("--holdout", type=int, help="at most so many holdout records, if not --records")
    parser.add_argument("--access", default="weights")
    parser.add_argument("--loss", help="the loss mask of training")
    parser.add_argument("--merged", action="store_true", help="audit the adapter merged into its base")
    parser.add_argument("--halves", type=int, metavar="SEEDS", help="the mean AUC on random halves of the holdout")
    args = parser.parse_args()
    quieten()
    for subject in args.subjects:
        training = subject / "training.json"
        base = json.loads(training.read_text())["base"] if training.exists() else None
        options = {"base": base, "max_members": args.records, "max_holdout": args.holdout or args.records}
        options |= {"access": args.access, "data": {"loss": args.loss, "max_length": TRAINED_TOKENS}}
        audit = Audit(
            subject / "model", members=subject / "members.jsonl", holdout=subject / "holdout.jsonl", **options
        )
        with tempfile.TemporaryDirectory() as folder:
            if args.merged:
                options["base"] = audit.inputs.models.base.name
                plain.load(options["base"], subject / "model").merge_and_unload().save_pretrained(folder)
                audit = Audit(folder, members=audit.inputs.members, holdout=audit.inputs.holdout, **options)
            if args.halves:
                rows = [row for row, _ in Records(subject / "holdout.jsonl").rows()][: args.records]
                halves(subject.name, Audit(subject / "model", members=rows[::2], holdout=rows[1::2], **options), args)
            else:
                strength(subject.name, audit, args.attacks)


def strength(name, audit, attacks):
    scoring = measure(audit.cohort)
    cohort = scoring.result
    header(f"{name}: {len(cohort.members.names)} + {len(cohort.holdout.names)}", "AUC", "TPR at 1% FPR")
    for attack in attacks:
        name, options = attack_and_options(attack)
        found = measure(partial(audit.membership, name, **options))
        for each in found.result.attacks.values():
            row(each.attack, *figures(each))
            if each.without_members:
                row(f"{each.attack}, knowing no members", *figures(each.without_members))
        row(f"({attack} took {found.seconds:.0f} s and {found.gigabytes:.1f} GB)", "", "")
    row(f"(scoring took {scoring.seconds:.0f} s)", "", "")
    row("holdout loss", f"{cohort.holdout.loss:.3f}", f"base {cohort.holdout.base_loss:.3f}")


def halves(name, audit, args):
    header(name, "mean AUC", "standard deviation", "lower bounds above 0.5")
    evidence, groups = audit.readings[0].evidence, audit.readings[0].groups
    for words in args.attacks:
        name, options = attack_and_options(words)
        attack = ATTACKS[name]
        stacked = [ATTACKS["mimic"].outcome(evidence, groups, {})] if attack.stacks else []
        outcome, aucs = attack.outcome(evidence, groups, attack.options(options), stacked), []
        for seed in range(args.halves):
            labels = np.random.default_rng(seed).permutation(len(groups)) % 2 == 0
            scores = cross_fit(outcome, labels, groups, seed=seed) if attack.learns else outcome
            aucs.append(replace(Roc.of(scores[labels], scores[~labels]), cross_fitted=attack.learns).auc)
        values = [each.value for each in aucs]
        row(words, f"{np.mean(values):.3f}", f"{np.std(values):.3f}", sum(each.low > 0.5 for each in aucs))


if __name__ == "__main__":
    main()
