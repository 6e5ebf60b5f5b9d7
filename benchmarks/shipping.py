"""What happens to an audit's figures and speed once a model ships.

gguf      merges a subject's adapter, quantises it with llama.cpp, and audits each file. Against the
          unquantised base only the first attack runs
server    the gap between llama-server's scores of the F32 file and the local ones
latency   requests a second against a stand-in that takes 50 ms for each
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from benchmarks import llama_cpp, plain
from benchmarks.measuring import figures, header, quieten, row
from benchmarks.stand_in import StandIn
from pandora_audit import Audit

LATENCY = 0.05


def audit_of(args, target, base=None, **options):
    sides = {side: args.subject / f"{side}.jsonl" for side in ("members", "holdout")}
    sizes = {"max_members": args.records, "max_holdout": args.records, "data": {"loss": args.loss, "max_length": 1024}}
    return Audit(target, base, **sides, **sizes, **options)


def base_of(args):
    return audit_of(args, args.subject / "model").inputs.models.base.name


def write_files(args, folder):
    base = base_of(args)
    modules = {"tuned": plain.load(base, args.subject / "model").merge_and_unload(), "base": plain.load(base)}
    tokenizer = AutoTokenizer.from_pretrained(base)
    return [
        llama_cpp.write_gguf(each, tokenizer, folder / f"{name}.gguf", args.splitting) for name, each in modules.items()
    ]


def gguf(args, folder):
    header("Target", "Base", *args.attacks, "Extractable", "Holdout loss")
    exact = dict(zip(("target", "base"), write_files(args, folder), strict=True))
    for kind in args.kinds:
        files = {side: path if kind == "F32" else llama_cpp.quantised(path, kind) for side, path in exact.items()}
        for base_kind, base in {kind: files["base"], "F32": exact["base"]}.items():
            audit = audit_of(args, files["target"], base)
            attacks = args.attacks if base_kind == kind else args.attacks[:1]
            found = [" / ".join(figures(audit.membership(name))) if name in attacks else "" for name in args.attacks]
            row(
                kind,
                base_kind,
                *found,
                f"{audit.extraction().fraction.value:.1%}",
                f"{audit.cohort().holdout.loss:.3f}",
            )


def server(args, folder):
    header("Tokens", "Mean gap in nats", "Tokens a second")
    with llama_cpp.llama_server(write_files(args, folder)[0], "--ctx-size", "4096") as url:
        local = audit_of(args, args.subject / "model").readings[0].evidence
        models = audit_of(args, url, base_of(args), cache=False).inputs.models
        models.target.check_unchanged()
        start, served = time.perf_counter(), models.score(models.target, [each.sequence for each in local.tokens])
        gaps = np.concatenate([ours.logp - theirs.logp for ours, theirs in zip(served, local.target_all, strict=True)])
        row(len(gaps), f"{np.abs(gaps).mean():.4f}", len(gaps) / (time.perf_counter() - start))


def latency(args, folder):
    """Once it has passed the probe, the stand-in repeats one answer, so that its model's time does not count."""
    header("Concurrency", "Requests a second", "Allowed", "Share")
    base = base_of(args)
    stand_in = StandIn({"tuned": plain.load(base, args.subject / "model")}, AutoTokenizer.from_pretrained(base))
    sequences = list(np.random.default_rng(0).integers(1000, size=(4000, 128)))
    with stand_in.serving() as url:
        for concurrency in (1, 8, 32):
            stand_in.latency, stand_in.intercept = 0, lambda _: None
            models = audit_of(args, url, base, cache=False, model={"concurrency": concurrency}).inputs.models
            models.score(models.target, sequences[:1])
            canned, count = stand_in.answer("/v1/completions", stand_in.posts[-2]), 100 * concurrency
            stand_in.latency, stand_in.intercept = (
                LATENCY,
                lambda body, canned=canned: len(body["prompt"]) == 128 and canned,
            )
            start = time.perf_counter()
            list(models.target.score(sequences[:count]))
            rate = count / (time.perf_counter() - start)
            row(concurrency, rate, concurrency / LATENCY, f"{rate * LATENCY / concurrency:.0%}")


def main():
    parts = {part.__name__: part for part in (gguf, server, latency)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("subject", type=Path, help="a subject folder; for GGUF, with an adapter on a Llama")
    parser.add_argument("--records", type=int, default=500, help="at most, on each side")
    parser.add_argument("--attacks", nargs="+", default=["ez_mia", "mimic", "update_trace"])
    parser.add_argument("--kinds", nargs="+", default=["F32", "Q8_0", "Q4_K_M"])
    parser.add_argument("--loss", help="the loss mask of training")
    parser.add_argument("--splitting", default="smollm", help="llama.cpp's name for the pre-tokenizer")
    args = parser.parse_args()
    quieten()
    with tempfile.TemporaryDirectory() as folder:
        parts[args.part](args, Path(folder))


if __name__ == "__main__":
    main()
