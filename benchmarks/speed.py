"""Times every feature beside the plain loop, in one run.

CORPORA holds wikitext.jsonl, support.jsonl, pile.jsonl, chat.jsonl and multilingual.jsonl. LIGHT and MEMORISED are
subject folders with a LoRA adapter: one that recites nothing and one that recites most of its members.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from benchmarks import plain
from benchmarks.corpus import cut_texts, write_sides
from benchmarks.measuring import header, measure, quieten, row
from pandora_audit import Audit, Records, assert_leaks_less
from pandora_audit.attacks.gradient_features import feature_set
from pandora_audit.canaries.canaries import CanaryFile
from pandora_audit.canaries.planting import PLAIN_TEMPLATE
from pandora_audit.forecast import product_rate

SMALL, CHAT = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
EIGHT = ["loss", "zlib", "min_k", "min_k_plus_plus", "flora", "ez_mia", "wbc", "hard_token"]


def inputs(corpora, folder):
    """Name, base and rows."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    texts = partial(cut_texts, tokenizer=tokenizer)
    yield "mixed lengths up to 128", SMALL, texts(corpora / "chat.jsonl", tokens=128)
    yield "mixed lengths up to 512", SMALL, texts(corpora / "chat.jsonl", tokens=512)
    yield "10-word rows", SMALL, texts(corpora / "support.jsonl", tokens=128)
    pile = texts(corpora / "pile.jsonl", tokens=1020)
    yield (
        "1,024-token rows",
        SMALL,
        [tokenizer.decode(tokenizer.encode(" ".join(pile[n : n + 9]))[:1020]) for n in range(0, 900, 9)],
    )
    yield "other scripts", SMALL, texts(corpora / "multilingual.jsonl", tokens=250)
    system = {"role": "system", "content": texts(corpora / "wikitext.jsonl", tokens=300)[1000]}
    chats = [row["messages"] for row, record in Records(corpora / "chat.jsonl").rows() if len(record.text) < 500]
    yield "chats with a shared system prompt", CHAT, [{"messages": [system, *chat]} for chat in chats]
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
    config = Qwen2Config(vocab_size=151_936, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
    for part in (AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained(folder / "wide")
    yield "150,000-token vocabulary", str(folder / "wide"), texts(corpora / "wikitext.jsonl", tokens=128)


def random_adapter(base, out):
    torch.manual_seed(0)
    model = get_peft_model(
        plain.load(base), LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    )
    model.save_pretrained(out)
    return sum(weight.numel() for name, weight in model.named_parameters() if "lora_" not in name and "wpe" not in name)


def scoring(args, folder):
    """All eight attacks against the plain loop's EZ-MIA, loading and tokenizing included on both sides."""
    rate = product_rate(torch.device(args.device))
    print(f"\nMatrix products run at {rate / 1e9:.0f} GFLOP/s.")
    header(
        "Input", "Records", "Plain s", "Ours s", "Ratio", "Share of product rate", "Plain GB", "Ours GB", "Largest gap"
    )
    for name, base, rows in inputs(args.corpora, folder):
        if args.only and not any(word in name for word in args.only):
            continue
        weights = random_adapter(base, folder / "adapter")
        rows = random.Random(0).sample(rows, min(len(rows), 3000))

        def encode(chosen, base=base):
            tokenizer = AutoTokenizer.from_pretrained(base)
            if isinstance(chosen[0], str):
                return tokenizer(chosen)["input_ids"]
            return tokenizer.apply_chat_template([each["messages"] for each in chosen])["input_ids"]

        def theirs(chosen, base=base):
            models = plain.load(base, folder / "adapter"), plain.load(base)
            return plain.ez_mia(*(model.to(args.device) for model in models), encode(chosen))

        def ours(chosen, base=base):
            sides = chosen[:-1], chosen[-1:]
            audit = Audit(
                folder / "adapter",
                base,
                *sides,
                max_members=3000,
                data={"loss": "all"},
                cache=False,
                model={"device": args.device},
            )
            return np.concatenate([[audit.membership(each) for each in EIGHT][5].member_scores])

        ends = np.cumsum([len(ids) for ids in encode(rows)])
        ours(rows[:2])  # imports
        for tokens in args.tokens:
            chosen = rows[: max(2, int(np.searchsorted(ends, tokens)))]
            fast, slow = measure(partial(ours, chosen)), measure(partial(theirs, chosen))
            share = 4 * weights * ends[len(chosen) - 1] / fast.seconds / rate
            gap = np.abs(fast.result - slow.result[:-1]).max()
            timings = slow.seconds, fast.seconds, f"{slow.seconds / fast.seconds:.1f}x", f"{share:.0%}"
            row(name, len(chosen), *timings, slow.gigabytes, fast.gigabytes, f"{gap:.0e}")


def subject_audit(subject, records, **options):
    sides = {side: subject / f"{side}.jsonl" for side in ("members", "holdout")}
    return Audit(
        subject / "model", **sides, **{"max_members": records, "max_holdout": records, "cache": False} | options
    )


def extraction(args, folder):
    """The gate from cold, against generating 20 suffixes for each record in one batch."""
    header("Subject", "Plain s a record", "Ours s a record", "Ratio", "Extracted")
    for subject in (args.light, args.memorised):
        audit = subject_audit(subject, 100, max_holdout=1)
        fast = measure(audit.extraction)
        models = plain.load(audit.inputs.base.name, subject / "model"), plain.load(audit.inputs.base.name)
        sequences = [tokens.sequence for tokens in audit.examination.evidence.tokens if len(tokens.sequence) >= 100][:3]
        slow = measure(
            lambda models=models, sequences=sequences: [plain.generate_then_rank(*models, ids) for ids in sequences]
        )
        theirs, ours = slow.seconds / len(sequences), fast.seconds / len(fast.result.members)
        row(subject.name, theirs, ours, f"{theirs / ours:.0f}x", f"{fast.result.fraction.value:.0%}")


def features(args, folder):
    """Each feature through the library, once the scoring pass has run."""
    (folder / "canaries.json").write_text(CanaryFile.generate(PLAIN_TEMPLATE, 24, (1, 4, 16), 0).model_dump_json())
    header("Feature", "Records a side", "Seconds", "Times the scoring pass", "GB")
    for records in args.records:
        audit = subject_audit(args.light, records, canaries=folder / "canaries.json")
        steps = {
            "scoring pass": audit.cohort,
            "the eight attacks": lambda a=audit: [a.membership(each) for each in EIGHT],
        }
        slow = ["grad_norm", "logreg", "nn", "model_stealing", "mope"] if records == min(args.records) else []
        steps |= {name: partial(audit.membership, name) for name in ["ensemble", "update_trace", *slow]}
        steps |= {"extraction": audit.extraction, "health checks": audit.health}
        steps |= {
            "canaries (128 references)": partial(audit.exposure, references=128),
            "comparison": partial(compare, audit),
        }
        found = {}
        for name, step in steps.items():
            found[name] = timed = measure(step)
            row(name, records, timed.seconds, timed.seconds / found["scoring pass"].seconds, timed.gigabytes)

    evidence = audit.examination.evidence.about(audit.examination.evidence.tokens[:8])
    model = plain.load(audit.inputs.base.name, args.light / "model").merge_and_unload()
    fast = measure(partial(feature_set, evidence, "all"))
    slow = measure(
        lambda: np.array([plain.gradient_norms(model, tokens.sequence).ravel() for tokens in evidence.tokens])
    )
    gap = np.abs(np.exp(fast.result) / slow.result - 1).max()
    print(f"\nGradient norms: {slow.seconds / fast.seconds:.1f}x two plain passes, largest relative gap {gap:.0e}.")


def compare(audit):
    try:
        assert_leaks_less(audit, than=audit, fpr=0.01)
    except AssertionError as error:
        return error


def interfaces(args, folder):
    """The default gates and the report as users call them, each in a new process."""
    header("Interface", "Records a side", "First run s", "Repeat s", "New limit s", "GB")
    gates = '[[gates]]\nmetric = "auc"\nbelow = 0.7\n[[gates]]\nmetric = "extractable_fraction"\nbelow = 0.02\n'
    library = (
        "from pandora_audit import Audit; a = Audit({!r}, None, 'members.jsonl', 'holdout.jsonl', cache='cache'); "
    )
    library += "a.membership().tpr(), a.extraction(), a.health()"
    target = str(args.light.absolute() / "model")
    commands = {
        "pytest": ["-m", "pytest", "--privacy-audit", "--privacy-report=report"],
        "command line": ["-m", "pandora_audit", "run", "--report=report"],
        "library": ["-c", library.format(target)],
    }
    for records in args.records:
        sides = [
            [row for row, _ in Records(args.light / f"{side}.jsonl").rows()][:records]
            for side in ("members", "holdout")
        ]
        for name, command in commands.items():
            here = Path(tempfile.mkdtemp(dir=folder))
            write_sides(here, *sides)
            policy = f'target = "{target}"\nmembers = "members.jsonl"\nholdout = "holdout.jsonl"\ncache = "cache"\n'
            runs = []
            for text in (policy, policy, policy + gates):
                (here / "pandora-audit.toml").write_text(text)
                runs.append(
                    measure(
                        partial(subprocess.run, [sys.executable, *command], cwd=here, capture_output=True),
                        children=True,
                    )
                )
                if b"Privacy verdict" not in runs[-1].result.stdout and runs[-1].result.returncode:
                    raise SystemExit(runs[-1].result.stderr.decode())
            row(name, records, *(run.seconds for run in runs), runs[0].gigabytes)


def main():
    parts = {part.__name__: part for part in (scoring, extraction, features, interfaces)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpora", "light", "memorised"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--only", nargs="+", help="words that pick among the scoring inputs")
    parser.add_argument("--tokens", type=int, nargs="+", default=[800, 8000], help="sizes of the scoring inputs")
    parser.add_argument("--records", type=int, nargs="+", default=[10, 100], help="sizes for features and interfaces")
    parser.add_argument("--device", default="cpu", help="for the scoring inputs")
    args = parser.parse_args()
    quieten()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.parts:
            parts[name](args, Path(folder))


if __name__ == "__main__":
    main()
