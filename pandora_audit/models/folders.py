"""Recognises the folders that hold models."""

import os
import re
from pathlib import Path

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(re.match(r"\s*[a-zA-Z]\w+://", source))


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def models_inside(folder: Path) -> list[Path]:
    """Returns the folders below this one that hold a model: each `checkpoint-N` in training order, then the others."""
    inside = {path.parent for depth in ("*", "*/*", "*/*/*") for path in folder.glob(f"{depth}/*config.json")}
    visible = (path for path in inside if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    found = [
        path
        for path in filter(holds_model, visible)
        if _step(path) is not None or any(each.suffix in _WEIGHT_SUFFIXES for each in path.iterdir())
    ]
    return sorted(found, key=lambda path: (path.parent, _step(path) is None, _step(path) or 0, path))


def _step(folder: Path) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"checkpoint-(\d+)", folder.name)) else None


def model_at(name: str, folder: Path) -> str:
    """Returns the path of a model relative to `folder`, or else `name` as it is, for the hub or a URL."""
    if is_url(name):
        return name
    local = folder / os.path.expanduser(name)
    is_path = local.exists() or Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    is_path = is_path or name.lower().endswith(".gguf")
    # A missing `out/lora` beside an `out` folder is a slip, and must not fetch a stranger's model of that name.
    is_path = is_path or ("/" in name and local.parent.is_dir())
    return os.path.normpath(local) if is_path else name
