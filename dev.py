"""Sets up an environment with tox and runs one task in it. Needs only Python 3.15 or later.

python dev.py demo    fine-tune a small model, audit it, distil it and audit again
python dev.py test    lint, type-check and test
python dev.py oldest  test on the oldest torch and transformers that we support
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".tox" / "bootstrap"
LLAMA_CPP = ROOT / ".tox" / "llama.cpp"


def install_llama_cpp() -> None:
    """The tests of GGUF files and served models run the real `llama-server` and `llama-quantize`."""
    if LLAMA_CPP.exists() or shutil.which("llama-server"):
        return
    if installer := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        options = ["--yes", "--quiet", f"--prefix={LLAMA_CPP}", "--override-channels", "--channel=conda-forge"]
        subprocess.run([installer, "create", *options, "llama.cpp=9222=cpu*"], check=True)
    else:
        print("The tests that need llama.cpp will be skipped. To run them, install micromamba or llama.cpp.")


def main(task: str = "", *arguments: str) -> int:
    if task not in ("demo", "test", "oldest") or sys.version_info < (3, 15):
        print(__doc__, file=sys.stderr)
        return 2
    python = TOOLS / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not python.exists():
        venv.create(TOOLS, with_pip=True)
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--constraint=constraints.txt", "tox"], cwd=ROOT, check=True
    )
    if task != "demo":
        install_llama_cpp()
    return subprocess.run([python, "-m", "tox", "run", "-e", task, "--", *arguments], cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
