"""Which models a run audits, and under what names."""

from collections import Counter
from pathlib import Path

from pandora_audit.errors import Problems, printable
from pandora_audit.models.folders import holds_model, is_url, model_at, models_inside
from pandora_audit.run.policy import Flags, Policy


def find_targets(flags: Flags, policy: Policy, folder: Path, problems: Problems) -> dict[str, str]:
    """Returns `given_targets`, with a folder standing for every model in it, such as a Trainer's checkpoints."""
    sources: dict[str, str] = {}
    for name, source in given_targets(flags, policy, folder, problems).items():
        path = Path(source)
        wanted = (policy.checkpoints and flags.gates) or not holds_model(path)
        inside = models_inside(path) if path.is_dir() and wanted else []
        sources |= {f"{name}/{each.relative_to(path).as_posix()}": str(each) for each in inside}
        if not inside or holds_model(path):
            sources[name] = source
    return {printable(name): source for name, source in sources.items()}


def given_targets(flags: Flags, policy: Policy, folder: Path, problems: Problems) -> dict[str, str]:
    """Returns each target's folder or hub name. Targets in flags replace the policy's, or pick among them by name."""
    given: list[tuple[str | None, str]] = []
    for flag in flags.targets:
        name, named, source = flag.partition("=")
        if flag in policy.targets and not (flags.folder / flag).exists():
            given.append((flag, model_at(policy.targets[flag], folder)))
        elif (
            named and not is_url(flag) and not (flags.folder / flag).exists()
        ):  # a sweep's folders are named like lr=1e-4
            given.append((name, model_at(source, flags.folder)))
        else:
            given.append((None, model_at(flag, flags.folder)))
    if not given:
        given = [(name, model_at(source, folder)) for name, source in policy.targets.items()]
        given += [(None, model_at(policy.target, folder))] if policy.target else []
    endings = Counter(Path(source).name for _, source in given)
    sources: dict[str, str] = {}
    for label, source in given:
        path = Path(source)
        label = label or ("served" if is_url(source) else None)  # a URL may hold a key, and is checked only later
        name = label or (path.name if endings[path.name] == 1 else f"{path.parent.name}-{path.name}")
        if name in sources:
            problems.add(f"Two targets are named `{name}`. Name each, as NAME=MODEL.")
        sources[name] = source
    return sources
