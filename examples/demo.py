"""Fine-tunes a small model on fictional patient notes, in full and with LoRA, and audits both."""

import argparse
import json
import subprocess
import sys
import warnings
from pathlib import Path

import transformers

from examples.finetune import finetune
from examples.notes import notes

BASE = "EleutherAI/pythia-14m"
POLICY = f"""\
base = "{BASE}"
members = "train.jsonl"
holdout = "validation.jsonl"

[data]
max_length = 256

[targets]
full = "full"
lora = "lora"
"""
MEANINGS = {
    "fail": "at least one attack went past its limit, so CI would stop this release",
    "inconclusive": "no limit was broken, but these records cannot certify that, so CI would stop it too",
    "pass": "every attack stayed below its limit with 95% confidence",
}
CLOSING = """
"Served" is what someone who can only query the model finds. "Weights published" is what someone who has its files
finds. A LoRA adapter gives away less than a full fine-tune, but can break the limits on both.

To audit your own model, give its training file and about 1,000 records of the same kind that it never saw:

  pytest --privacy-audit --privacy-target=out/lora \\
         --privacy-members=train.jsonl --privacy-holdout=validation.jsonl

For a full fine-tune, add --privacy-base=MODEL."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("demo-output"))
    parser.add_argument("--records", type=int, default=400, help="on each side")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    args.out.mkdir(parents=True, exist_ok=True)
    written = notes(2 * args.records)
    members, holdout = written[::2], written[1::2]
    for name, side in (("train", members), ("validation", holdout)):
        (args.out / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in side))
    (args.out / "pandora-audit.toml").write_text(POLICY)
    (args.out / "pytest.ini").write_text("[pytest]\n")

    print(f"Fine-tuning all the weights of {BASE} on {len(members)} fictional notes", flush=True)
    finetune(BASE, members, args.out / "full", rank=None, epochs=3, learning_rate=5e-4, batch_size=8)
    print("Fine-tuning a LoRA adapter on the same notes", flush=True)
    finetune(BASE, members, args.out / "lora", rank=8, epochs=2, learning_rate=5e-4, batch_size=8)

    command = ["pytest", "--privacy-audit", "--privacy-report=privacy-report", "-q"]
    print(f"\n$ cd {args.out} && {' '.join(command)}", flush=True)
    status = subprocess.run([sys.executable, "-m", *command], cwd=args.out, check=False).returncode
    path = args.out / "privacy-report" / "report.json"
    if status not in (0, 1) or not path.exists() or (report := json.loads(path.read_text()))["problems"]:
        print("The audit did not run to its end.", file=sys.stderr)
        return 1

    print(f"\npytest exited with {status}.")
    for name in ("full", "lora"):
        verdicts = {gate["verdict"] for gate in report["gates"] if gate["target"] == name}
        verdict = next(each for each in MEANINGS if each in verdicts)
        print(f"  {name}: {verdict}: {MEANINGS[verdict]}.")
    print(f"The report is {path.with_suffix('.html')}.\n{CLOSING}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
