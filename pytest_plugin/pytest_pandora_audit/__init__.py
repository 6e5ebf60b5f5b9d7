"""The pytest plugin. Every pytest run imports this, so it imports the engine only under `--privacy-audit`."""

import pytest

from pytest_pandora_audit.fixtures import (
    base_model,
    canary_set,
    holdout_set,
    member_set,
    privacy_audit,
    privacy_audits,
    privacy_target,
    target_model,
)

__all__ = [
    "base_model",
    "canary_set",
    "holdout_set",
    "member_set",
    "privacy_audit",
    "privacy_audits",
    "privacy_target",
    "target_model",
]

_NEED_AUDIT = {
    f"privacy_{flag}"
    for flag in ("config", "target", "base", "members", "holdout", "report", "baseline", "update_baseline", "no_cache")
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("privacy", "privacy audit (write --option=value: a space would move the rootdir)").addoption
    add("--privacy-audit", action="store_true", help="Run the privacy gates, and the tests that use their fixtures.")
    add(
        "--privacy-config",
        metavar="PATH",
        action="append",
        help="The policy. Default: pandora-audit.toml, or pyproject.toml.",
    )
    add("--privacy-target", metavar="[NAME=]MODEL", action="append", help="A folder or hub name to audit. Repeatable.")
    add(
        "--privacy-base",
        metavar="MODEL",
        action="append",
        help="What it was fine-tuned from. An adapter names its own.",
    )
    add("--privacy-members", metavar="DATA", action="append", help="The records that it was trained on. Repeatable.")
    add(
        "--privacy-holdout",
        metavar="DATA",
        action="append",
        help="Records of the same kind that it never saw. Repeatable.",
    )
    add("--privacy-report", metavar="DIR", action="append", help="Write report.json, report.html and report.md here.")
    add("--privacy-baseline", metavar="PATH", action="append", help="Also fail on a rise since this baseline.")
    add("--privacy-update-baseline", action="store_true", help="Write the baseline instead of gating on it.")
    add("--privacy-no-cache", action="store_true", help="Score everything afresh, and keep nothing.")


def pytest_configure(config: pytest.Config) -> None:
    given = [f"--{key.replace('_', '-')}" for key, value in vars(config.option).items() if key in _NEED_AUDIT and value]
    if given and not config.getoption("privacy_audit") and not config.getoption("help"):
        raise pytest.UsageError(
            f"pandora-audit: without --privacy-audit nothing is audited, and {given[0]} is ignored. Add it."
        )
    if config.getoption("privacy_audit") and not config.getoption("help"):
        from pytest_pandora_audit.session import start

        start(config)
