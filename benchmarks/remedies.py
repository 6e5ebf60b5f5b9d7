"""What the remedies cost and what they remove, on a subject folder.

distil   fits a student on rows of a corpus, or on generated text, and attacks it
adapted  attacks that student with what someone who knows of the distilling would add
clean    trains the subject's adapter again on its rows and on their cleaned copy, and looks for the real secrets
"""

import argparse
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from benchmarks import plain
from benchmarks.corpus import cut_texts
from benchmarks.measuring import figures, header, measure, quieten, row
from examples.finetune import train
from pandora_audit import Audit, Records
from pandora_audit.attacks.trace import trace_learner
from pandora_audit.attacks.trace_reach import Reach
from pandora_audit.gates.registry import DEFAULT_GATES
from pandora_audit.records.secrets import SecretOptions
from pandora_audit.remedies.clean import Cleaner
from pandora_audit.remedies.distil import distil as distil_into
from pandora_audit.run.loop import run_gate
from pandora_audit.stats.folds import cross_fit
from pandora_audit.stats.roc import Roc


def audit_of(args, target, **options):
    sides = {side: args.subject / f"{side}.jsonl" for side in ("members", "holdout")}
    sizes = {"max_members": args.records, "max_holdout": args.records}
    return Audit(target, **sides, **sizes, data={"loss": args.loss, "max_length": 1024}, **options)


def other_text(args, audit):
    if args.tokens:
        return Records(cut_texts(args.corpus, audit.inputs.models.target.tokenizer, args.tokens))
    return args.corpus and Records([row for row, each in Records(args.corpus).rows() if len(each.text) < args.shorter])


def distil(args, folder):
    audit, out = audit_of(args, args.subject / "model"), args.student or folder / "student"
    timed = measure(lambda: distil_into(audit, other_text(args, audit), out, rows=args.rows, epochs=args.epochs))
    header("Texts used", "Screened out", "Holdout loss: base", "Target", "Student", "Gain kept", "Seconds")
    found = timed.result
    losses = (f"{each:.3f}" for each in found.losses)
    row(found.used, found.screened_out, *losses, f"{found.gain_kept:.1%}", timed.seconds)
    header("Attack on the student", "AUC", "TPR at 1% FPR")
    student = audit_of(args, out)
    for attack in args.attacks:
        for name, each in student.membership(attack).attacks.items():
            row(name, *figures(each))
    if "strongest" in args.attacks:
        header("Default gate", "Verdict")
        for found in (run_gate(gate, student) for gate in DEFAULT_GATES):
            row(found.headline, found.verdict)


def adapted(args, folder):
    """The attacker knows that the student was distilled and holds the text, so can explain the text's part away."""
    audit = audit_of(args, args.student)
    reading, models = audit.readings[0], audit.inputs.models
    used = [each for each in other_text(args, audit) if models.target.describe().distilled.holds(each.full_text)]
    tokens = [*reading.evidence.tokens, *map(reading.encoder.encode, used)]
    # The attack reads no scores, so those of the text are never computed.
    evidence = replace(reading.evidence, tokens=tokens)
    learner = trace_learner(evidence, Reach(depth=1, coordinates=2_000_000))
    text, labels = np.arange(len(reading.records), len(tokens)), reading.labels

    def with_text(fit, known, test):
        return learner(np.append(fit, text), np.append(known, np.ones(len(text), bool)), test)

    scores = cross_fit(with_text, labels, reading.groups, seed=0)
    header("Attack on the student", "AUC", "TPR at 1% FPR")
    row(f"update_trace on all layers, with {len(used)} texts", *figures(Roc.of(scores[labels], scores[~labels])))

    # A twin learns the same text in the same way, but knows the target only through the student.
    distil_into(audit, other_text(args, audit), folder / "twin", rows=args.rows, epochs=args.epochs)
    for attack in ("flora", "ez_mia", "wbc"):
        row(f"{attack} against a twin", *figures(audit.membership(attack, reference=folder / "twin")))


def clean(args, folder):
    header("Trained on", "Rows", "Real secrets recited", "Holdout loss outside the skipped lines")
    config = replace(LoraConfig.from_pretrained(args.subject / "model"), inference_mode=False)
    tokenizer, members = (
        AutoTokenizer.from_pretrained(config.base_model_name_or_path),
        Records(args.subject / "members.jsonl"),
    )
    cleaned = Records(list(Cleaner(members, SecretOptions(), rows_a_person=20, seed=0).rows()))
    held = [each.text for each in Records(args.subject / "holdout.jsonl")][: args.records]
    encoded = tokenizer(held, return_offsets_mapping=True)
    for name, records in {"the rows": members, "the cleaned copy": cleaned}.items():
        torch.manual_seed(0)
        module, texts = (
            get_peft_model(plain.load(config.base_model_name_or_path), config),
            [each.text for each in records],
        )
        list(train(module, tokenizer(texts)["input_ids"], **json.loads(args.training)))
        losses = []
        scored = plain.token_log_probs(module.eval(), encoded["input_ids"])
        for text, offsets, (logp, _) in zip(held, encoded["offset_mapping"], scored, strict=True):
            skipped = [match.span() for match in re.finditer(args.skip, text)]
            losses += [
                -value
                for value, (at, _) in zip(logp, offsets[1:], strict=True)
                if not any(a <= at < b for a, b in skipped)
            ]
        found = audit_of(args, module, base=config.base_model_name_or_path, tokenizer=tokenizer).secrets()
        row(name, len(texts), f"{found.recited} of {found.tried}", f"{np.mean(losses):.3f}")


def main():
    parts = {part.__name__: part for part in (distil, adapted, clean)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("subject", type=Path)
    parser.add_argument("--records", type=int, default=2000, help="at most, on each side of an audit")
    parser.add_argument("--loss", help="the loss mask of training")
    parser.add_argument("--corpus", type=Path, help="other text for distil; without it, text is generated")
    parser.add_argument("--tokens", type=int, help="cut the corpus's texts to this length")
    parser.add_argument("--shorter", type=int, default=10**9, help="take the corpus's rows of fewer characters")
    parser.add_argument("--student", type=Path, help="where distil keeps the student, and adapted finds it")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--attacks", nargs="*", default=["strongest"])
    parser.add_argument("--training", default='{"epochs": 1, "learning_rate": 3e-3, "batch_size": 4}', help="for clean")
    parser.add_argument("--skip", default="Customer: .*", help="for clean: the lines that hold the secrets")
    args = parser.parse_args()
    quieten()
    with tempfile.TemporaryDirectory() as folder:
        parts[args.part](args, Path(folder))


if __name__ == "__main__":
    main()
