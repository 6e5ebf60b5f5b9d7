"""The fixtures. All are lazy: a model loads, and a file is read, only when a figure needs it."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pandora_audit import Audit, Model, Records
    from pandora_audit.release import Release

RELEASE = pytest.StashKey["Release"]()
PARTS = {
    "target_model": "target",
    "base_model": "base",
    "member_set": "members",
    "holdout_set": "holdout",
    "canary_set": "canaries",
}
"""The fixtures that a conftest may override, and what the engine calls them."""


def _release(request: pytest.FixtureRequest) -> "Release":
    if RELEASE not in request.config.stash:
        pytest.skip("needs --privacy-audit")
    return request.config.stash[RELEASE]


@pytest.fixture(scope="session")
def privacy_target(request: pytest.FixtureRequest) -> str:
    """The name of the target under test. With several targets, a test that depends on it runs once for each."""
    return str(getattr(request, "param", _release(request).names[0]))


@pytest.fixture(scope="session")
def target_model(request: pytest.FixtureRequest, privacy_target: str) -> "Model | None":
    """The model to audit. Override it with a path, a hub name, or a live `(model, tokenizer)`."""
    return _release(request).models(privacy_target)[0]


@pytest.fixture(scope="session")
def base_model(request: pytest.FixtureRequest, privacy_target: str) -> "Model | None":
    """The model that the target was fine-tuned from."""
    return _release(request).models(privacy_target)[1]


@pytest.fixture(scope="session")
def member_set(request: pytest.FixtureRequest) -> "Records | None":
    """The records that the target was trained on. Override it with a path, a list, or a `Dataset`."""
    return _release(request).members


@pytest.fixture(scope="session")
def holdout_set(request: pytest.FixtureRequest) -> "Records | None":
    """Records of the same kind that the target never saw."""
    return _release(request).holdout


@pytest.fixture(scope="session")
def canary_set(request: pytest.FixtureRequest) -> "Records | None":
    """Made-up records, half of them planted in the training data."""
    return _release(request).canaries


@pytest.fixture(scope="session")
def privacy_audit(
    request: pytest.FixtureRequest,
    privacy_target: str,
    target_model: Any,
    base_model: Any,
    member_set: Any,
    holdout_set: Any,
    canary_set: Any,
) -> "Audit":
    """The audit of `target_model`."""
    release = _release(request)
    if target_model is not release.models(privacy_target)[0] and base_model is release.models(privacy_target)[1]:
        base_model = release.stated_base(privacy_target)  # the base that another adapter names is not this one's
    return release.audit(privacy_target, target_model, base_model, member_set, holdout_set, canary_set)


@pytest.fixture(scope="session")
def privacy_audits(request: pytest.FixtureRequest) -> "dict[str, Audit]":
    """Every target's audit, by name."""
    release = _release(request)
    if len(release.names) == 1:
        return {release.names[0]: request.getfixturevalue("privacy_audit")}
    base, *data = (request.getfixturevalue(name) for name in list(PARTS)[1:])
    overridden = all(base is not release.models(name)[1] for name in release.names)
    return {
        name: release.audit(name, release.models(name)[0], base if overridden else release.models(name)[1], *data)
        for name in release.names
    }
