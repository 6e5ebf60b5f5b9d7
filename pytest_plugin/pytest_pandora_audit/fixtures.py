"""The fixtures. All are lazy: a model loads, and a file is read, only when a figure needs it."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pandora_audit import Audit, Records
    from pandora_audit.models.interface import Scoring
    from pandora_audit.run.run import Run

RUN = pytest.StashKey["Run"]()
PARTS = {
    "target_model": "target",
    "base_model": "base",
    "member_set": "members",
    "holdout_set": "holdout",
    "canary_set": "canaries",
}
"""The fixtures that a conftest may override, and what the engine calls them."""


def _run(request: pytest.FixtureRequest) -> Run:
    if RUN not in request.config.stash:
        pytest.skip("needs --privacy-audit")
    return request.config.stash[RUN]


@pytest.fixture(scope="session")
def privacy_target(request: pytest.FixtureRequest) -> str:
    """The name of the target under test. With several targets, a test that depends on it runs once for each."""
    return str(getattr(request, "param", _run(request).names[0]))


@pytest.fixture(scope="session")
def target_model(request: pytest.FixtureRequest, privacy_target: str) -> Scoring | None:
    """The model to audit. Override it with a path, a hub name, or a live `(model, tokenizer)`."""
    return _run(request).models(privacy_target)[0]


@pytest.fixture(scope="session")
def base_model(request: pytest.FixtureRequest, privacy_target: str) -> Scoring | None:
    """The model that the target was fine-tuned from."""
    return _run(request).models(privacy_target)[1]


@pytest.fixture(scope="session")
def member_set(request: pytest.FixtureRequest) -> Records | None:
    """The records that the target was trained on. Override it with a path, a list, or a `Dataset`."""
    return _run(request).members


@pytest.fixture(scope="session")
def holdout_set(request: pytest.FixtureRequest) -> Records | None:
    """Records of the same kind that the target never saw."""
    return _run(request).holdout


@pytest.fixture(scope="session")
def canary_set(request: pytest.FixtureRequest) -> Records | None:
    """Made-up records, half of them planted in the training data."""
    return _run(request).canaries


@pytest.fixture(scope="session")
def privacy_audit(
    request: pytest.FixtureRequest,
    privacy_target: str,
    target_model: Any,
    base_model: Any,
    member_set: Any,
    holdout_set: Any,
    canary_set: Any,
) -> Audit:
    """The audit of `target_model`."""
    run = _run(request)
    run.problems.raise_if_any()  # an xdist worker has had no preflight
    if target_model is not run.models(privacy_target)[0] and base_model is run.models(privacy_target)[1]:
        base_model = run.stated_base  # the base that another adapter names is not this one's
    return run.audit(privacy_target, target_model, base_model, member_set, holdout_set, canary_set)


@pytest.fixture(scope="session")
def privacy_audits(request: pytest.FixtureRequest) -> dict[str, Audit]:
    """Every target's audit, by name."""
    run = _run(request)
    if len(run.names) == 1:
        return {run.names[0]: request.getfixturevalue("privacy_audit")}
    base, *data = (request.getfixturevalue(name) for name in list(PARTS)[1:])
    overridden = all(base is not run.models(name)[1] for name in run.names)
    return {
        name: run.audit(name, run.models(name)[0], base if overridden else run.models(name)[1], *data)
        for name in run.names
    }
