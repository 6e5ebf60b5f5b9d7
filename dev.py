"""Sets up an environment with tox and runs one task in it. Needs only Python 3.15 or later.

python dev.py demo    fine-tune two small models and audit them
python dev.py test    lint, type-check and test
python dev.py oldest  test on the oldest torch and transformers that we support
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".tox" / "bootstrap"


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
    return subprocess.run([python, "-m", "tox", "run", "-e", task, "--", *arguments], cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
