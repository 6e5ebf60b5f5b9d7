"""Experiments of Pandora's White-Box and EZ-MIA, on any corpus and model. Models in --work are reused."""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import plain
from benchmarks.corpus import two_sides
from benchmarks.measuring import attack_and_options, figures, header, quieten, row
from examples.finetune import finetune, train
from pandora_audit import Audit, NotMeasurableError
from pandora_audit.gates.wording import SHARE, percent


def show(audit, attacks):
    header(audit.name, "AUC", "TPR at 1% FPR")
    for attack in attacks:
        try:
            name, options = attack_and_options(attack)
            row(attack, *figures(audit.membership(name, **options)))
        except NotMeasurableError as error:
            row(attack, "not measured", error)
    print(*(check.detail for check in audit.health() if check.name == "blind" or not check.ok), sep="\n")


def tuned(args, name, members, holdout, **training):
    if not (args.work / name).exists():
        finetune(args.model, members, args.work / name, **training)
    return Audit(args.work / name, args.model, members, holdout, max_members=args.studied, max_holdout=args.studied)


def table20(args, tokenizer, members, holdout):
    """Membership after one epoch of full fine-tuning."""
    audit = tuned(
        args, "table20", members, holdout, rank=None, epochs=1, learning_rate=5e-5, batch_size=1, adafactor=True
    )
    show(audit, ["loss", "zlib", "min_k", "flora", "ez_mia", "wbc", "ensemble"])


def lora_gap(args, tokenizer, members, holdout):
    """EZ-MIA on a full fine-tune and on LoRA."""
    for name, rank in (("full", None), ("lora", 16)):
        audit = tuned(args, name, members, holdout, rank=rank, epochs=3, learning_rate=1e-4)
        show(audit, ["loss", "flora", "ez_mia", "wbc", "ensemble"])


def table2(args, tokenizer, members, holdout):
    """Extraction by epoch."""
    torch.manual_seed(0)
    model, sequences = plain.load(args.model), tokenizer(members)["input_ids"]
    header("Epochs", "Precision", "Share with p > 0.05", "Hamming", "Greedy")

    def study(epoch):
        found = Audit((model, tokenizer), args.model, members, holdout).extraction_study(records=args.studied)
        ranking, likely = found.rankings["flora"], found.grid[0].shares[0.05]
        row(epoch, SHARE.bounded(ranking.precision), percent(likely), ranking.hamming, percent(found.greedy.value))

    study(0)
    for epoch in train(
        model, sequences, epochs=max(args.epochs), learning_rate=args.rate, batch_size=4, adafactor=True
    ):
        if epoch in args.epochs:
            study(epoch)
            model.save_pretrained(args.work / f"epoch-{epoch}")


def table3(args, tokenizer, members, holdout):
    """Generation classifiers against membership classifiers, as rankers. Run table2 first, for its last model."""
    audit = Audit(args.work / f"epoch-{max(args.epochs)}", args.model, members, holdout)
    study = audit.extraction_study(rankers=["flora", "logreg", "nn", "gen_logreg", "gen_nn"], records=args.studied)
    header("Ranker", "AUC, true against generated", "True suffix first", "Precision")
    for name, ranking in study.rankings.items():
        row(name, f"{ranking.auc:.3f}", SHARE.bounded(ranking.true_first), percent(ranking.precision.value))


def pretraining(args, tokenizer, members, holdout):
    """The attacks that need no base, on MODEL's architecture trained from scratch for one epoch."""
    if not (args.work / "pretrained").exists():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
        list(train(model, tokenizer(members)["input_ids"], epochs=1, learning_rate=1e-3, batch_size=4))
        for part in (model, tokenizer):
            part.save_pretrained(args.work / "pretrained")
    sizes = {"max_members": args.studied, "max_holdout": args.studied}
    audit = Audit(args.work / "pretrained", None, members, holdout, pretrained=True, **sizes)
    learned = ["logreg", "nn", "model_stealing", "model_stealing projection=whole"]
    show(audit, ["loss", "zlib", "min_k", "min_k_plus_plus", "grad_norm", "mope", *learned])


def main():
    experiments = {each.__name__: each for each in (table20, lora_gap, table2, table3, pretraining)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("corpus", help="records, or a folder with members.jsonl and holdout.jsonl")
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True, help="where trained models are kept")
    parser.add_argument("--records", type=int, default=500, help="on each side")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--studied", type=int, default=500, help="records of each side that are attacked")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 2, 3], help="for table2")
    parser.add_argument("--rate", type=float, default=5e-5, help="for table2")
    args = parser.parse_args()
    quieten()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    experiments[args.experiment](args, tokenizer, *two_sides(args.corpus, tokenizer, args.records, args.tokens))


if __name__ == "__main__":
    main()
