"""The policy file, and the flags that override it."""

import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from pandora_audit.audit.inputs import AuditOptions
from pandora_audit.errors import InputError, Problems, did_you_mean
from pandora_audit.gates.registry import GateTable

POLICY_FILE = "pandora-audit.toml"
_TABLE = "pandora-audit"


class Policy(AuditOptions):
    target: str | None = None
    targets: dict[str, str] = {}
    checkpoints: bool = True
    base: str | None = None
    reference: str | None = None
    tokenizer: str | None = None
    members: str | list[str] | None = Field(default=None, min_length=1)
    holdout: str | list[str] | None = Field(default=None, min_length=1)
    canaries: str | None = None
    cache: bool | str = True
    gates: list[GateTable] | None = None


@dataclass(frozen=True)
class Flags:
    """What the command line or pytest was given. Paths are relative to `folder`, where the command was run."""

    folder: Path = field(default_factory=Path.cwd)
    config: str | None = None
    targets: Sequence[str] = ()
    base: str | None = None
    members: Sequence[str] = ()
    holdout: Sequence[str] = ()
    baseline: str | None = None
    update_baseline: bool = False
    cache: bool | str = True
    fail_fast: bool = False
    gates: bool = True
    """False for a command that has its own question, and ignores the policy's gates."""


def read_policy(flags: Flags, problems: Problems, root: Path | None = None) -> tuple[Policy, Path]:
    """Returns the policy and its path. Keys with problems are left out, so that the rest can still be checked."""
    path, table = _find(flags, root or flags.folder)
    where = os.path.relpath(path, flags.folder)
    try:
        policy = Policy.model_validate(table)
    except ValidationError as error:
        problems.add(*Policy.describe(error, where))
        broken = {problem["loc"][0] for problem in error.errors()}
        policy = Policy.model_validate({key: value for key, value in table.items() if key not in broken})
    if policy.target and policy.targets:
        problems.add(f"{where}: give `target` or [targets], not both.")
    return policy if flags.gates else policy.model_copy(update={"gates": []}), path


def _find(flags: Flags, root: Path) -> tuple[Path, dict[str, Any]]:
    if flags.config is not None:
        path = flags.folder / os.path.expanduser(flags.config)
        table = _table(path)
        if table is None:
            raise InputError(f"{flags.config} has no [tool.{_TABLE}] table.")
        return path, table
    upwards = [folder for folder in flags.folder.parents if folder.is_relative_to(root)]
    for folder in (flags.folder, *upwards, root):
        paths = [path for path in (folder / POLICY_FILE, folder / "pyproject.toml") if path.exists()]
        found = [(path, table) for path in paths if (table := _table(path)) is not None]
        if len(found) > 1:
            raise InputError(f"{folder} has a policy in both {POLICY_FILE} and pyproject.toml. Keep one.")
        if found:
            return found[0]
        for path in folder.glob("*"):
            if re.fullmatch(r"\.?pandora.?audit\.(toml(\.txt)?|ya?ml|ini|cfg)", path.name, re.IGNORECASE):
                raise InputError(f"{path.name} would be ignored. A policy is named {POLICY_FILE}, and is in TOML.")
    return flags.folder / POLICY_FILE, {}


def _table(path: Path) -> dict[str, Any] | None:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the policy {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid TOML in UTF-8: {error}.") from None
    tools = document.get("tool")
    if path.name != "pyproject.toml" and not isinstance(tools, dict):
        return document
    tools = tools if isinstance(tools, dict) else {}
    for name in [*(f"tool.{name}" for name in tools), *document]:
        if name != f"tool.{_TABLE}" and re.match(r"(tools?\.)?pandora.?audit", name, re.IGNORECASE):
            raise InputError(f"{path.name}: unknown table [{name}].{did_you_mean(name.rpartition('.')[2], [_TABLE])}")
    # TOML puts a [[gates]] that follows [tool.pandora-audit] at the top level, where it would be ignored.
    strays = document.keys() - {"tool"}
    if path.name == "pyproject.toml":
        strays &= Policy.model_fields.keys() if _TABLE in tools else {"gates"}
    if strays and (_TABLE in tools or path.name == "pyproject.toml"):
        key = min(strays)
        raise InputError(f"{path.name}: `{key}` stands outside [tool.{_TABLE}]. Write it as `tool.{_TABLE}.{key}`.")
    table: dict[str, Any] | None = tools.get(_TABLE)
    if table is None and path.name == POLICY_FILE:
        raise InputError(f"{path.name} has a [tool] table, but no [tool.{_TABLE}].")
    return table
