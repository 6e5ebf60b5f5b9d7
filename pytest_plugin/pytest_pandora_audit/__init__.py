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


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("privacy", "privacy audit (write --option=value: a space would move the rootdir)").addoption
    add("--privacy-audit", action="store_true", help="Run the privacy gates, and the tests that use their fixtures.")
    add("--privacy-config", metavar="PATH", help="The policy. Default: pandora-audit.toml, or pyproject.toml.")
    add("--privacy-target", metavar="[NAME=]MODEL", action="append", help="A folder or hub name to audit. Repeatable.")
    add("--privacy-base", metavar="MODEL", help="What it was fine-tuned from. An adapter names its own.")
    add("--privacy-members", metavar="DATA", help="The records that it was trained on.")
    add("--privacy-holdout", metavar="DATA", help="Records of the same kind that it never saw.")
    add("--privacy-report", metavar="DIR", help="Write report.json, report.html and report.md here.")
    add("--privacy-baseline", metavar="PATH", help="Also fail on a rise since this baseline.")
    add("--privacy-update-baseline", action="store_true", help="Write the baseline instead of gating on it.")
    add("--privacy-no-cache", action="store_true", help="Score everything afresh, and keep nothing.")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("privacy_audit") and not config.getoption("help"):
        from pytest_pandora_audit.session import start

        start(config)
