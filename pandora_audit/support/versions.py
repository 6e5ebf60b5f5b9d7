"""Which code produced a result. Nothing in the cache outlives a change to it."""

from functools import cache
from importlib import metadata
from pathlib import Path

from pandora_audit.support.files import digest, file_digest

_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "bitsandbytes", "numpy", "scikit-learn")


@cache
def versions() -> dict[str, str]:
    found = {}
    for name in ("pandora-audit", *_LIBRARIES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


@cache
def code_digest() -> str:
    """Returns a hash of the libraries' versions and of our own code, which an install from git changes unannounced."""
    return digest(versions(), [file_digest(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))])
