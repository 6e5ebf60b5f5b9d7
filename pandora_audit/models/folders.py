"""Recognises the folders that hold models."""

from pathlib import Path


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def epochs_of(folder: Path) -> list[Path]:
    """Returns the `checkpoint-N` folders of a Trainer's output, in training order."""
    found = [path for path in folder.glob("checkpoint-*") if path.name[11:].isdigit() and holds_model(path)]
    return sorted(found, key=lambda path: int(path.name[11:]))
