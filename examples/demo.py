"""Fine-tunes a LoRA adapter on fictional notes, audits it, distils it, and audits the student."""

import argparse
import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import transformers

from examples.finetune import finetune
from examples.notes import notes

BASE = "EleutherAI/pythia-14m"
POLICY = """\
members = "train.jsonl"
holdout = "validation.jsonl"

[data]
max_length = 64
"""
PAPERS = ("loss", "flora", "ez_mia")
MEANINGS = {
    "fail": "at least one attack went past its limit, so CI would stop this release",
    "inconclusive": "no limit was broken, but these records cannot certify that, so CI would stop it too",
    "pass": "every attack stayed below its limit with 95% confidence",
}
CLOSING = """
To audit your own model, give its training file and about 1,000 records of the same kind that it never saw:

  pytest --privacy-audit --privacy-target=out/lora \\
         --privacy-members=train.jsonl --privacy-holdout=validation.jsonl

For a full fine-tune, add --privacy-base=MODEL."""


def run(folder: Path, program: str, *arguments: str) -> int:
    print(f"\n$ {program} {' '.join(arguments)}", flush=True)
    return subprocess.run(
        [sys.executable, "-m", program.replace("-", "_"), *arguments], cwd=folder, check=False
    ).returncode


def audit(folder: Path, target: str) -> dict:
    status = run(
        folder, "pytest", "--privacy-audit", f"--privacy-target={target}", f"--privacy-report={target}-report", "-q"
    )
    path = folder / f"{target}-report" / "report.json"
    if status not in (0, 1) or not path.exists() or (report := json.loads(path.read_text()))["problems"]:
        sys.exit("The audit did not run to its end.")
    return report


def summary(report: dict) -> str:
    """Says what the report measured, whatever that is."""
    [target], [auc, tpr, *_] = report["targets"], report["gates"]
    papers = [target["attacks"][name] for name in PAPERS]
    cleared = all(each["auc"]["high"] < auc["limit"] and each["tpr"]["high"] < tpr["limit"] for each in papers)
    best, outcome = max(each["auc"]["value"] for each in papers), "clear" if cleared else "do not clear"
    return f"""
{target["name"]}: {report["verdict"]}: {MEANINGS[report["verdict"]]}.
  The papers' attacks reach AUC {best:.3f}, and {outcome} it.
  Our strongest reaches AUC {auc["value"]:.3f}, and finds {tpr["value"]:.1%} of the rows at 1% false positives.
  Secrets recited: {target["secrets"]["recited"]}.
  Holdout loss: {target["holdout_loss"]:.3f}, where the base has {target["base_holdout_loss"]:.3f}."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("demo-output"))
    parser.add_argument("--records", type=int, default=1000, help="on each side")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    args.out.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    private = notes(2 * args.records, tokenizer, regular_share=0.04)
    files = {"train": private[::2], "validation": private[1::2], "public": notes(args.records, tokenizer, seed=1)}
    for name, texts in files.items():
        (args.out / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (args.out / "pandora-audit.toml").write_text(POLICY)
    (args.out / "pytest.ini").write_text("[pytest]\n")

    print(f"Fine-tuning a LoRA adapter of {BASE} on {args.records:,} fictional notes, in {args.out}", flush=True)
    finetune(BASE, files["train"], args.out / "lora", rank=16, epochs=2, learning_rate=1e-3, batch_size=8)
    before = audit(args.out, "lora")
    if (args.out / "student" / "pandora-distilled.json").exists():  # from an earlier run
        shutil.rmtree(args.out / "student")
    if run(args.out, "pandora-audit", "distil", "--target=lora", "--text=public.jsonl", "--out=student"):
        sys.exit("Distilling did not run to its end.")
    after = audit(args.out, "student")
    print(summary(before), summary(after), sep="\n")
    print(f"\nThe reports are lora-report/report.html and student-report/report.html in {args.out}.\n{CLOSING}")


if __name__ == "__main__":
    main()
