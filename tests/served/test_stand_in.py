"""Served models, against a stand-in on loopback."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.stand_in import StandIn
from pandora_audit import Audit, AuditError, GateError, InputError, assert_extractable_fraction_below
from pandora_audit.cli.app import app
from pandora_audit.models.served.address import Address
from tests import tiny
from tests.people import trained_on
from tests.test_canaries import canaries_for

NAMED = '[model]\nname = "tuned"\n'
TEXT = 'access = "text"\n'
# Limits that any model is under, so that only a refusal can keep the run from passing.
LENIENT = '[[gates]]\nmetric = "extractable_fraction"\nbelow = 0.999\n'


@pytest.fixture
def stand_in(world, reciter):
    def make(tuned=reciter[0], **options):
        return StandIn({"base": world.fresh(), "tuned": tuned}, tiny.tokenizer(), **options)

    return make


def audit_of(url, world, reciter, model=None, **options):
    return Audit(
        url, world.base, *reciter[1:], **{"cache": False, "model": {"name": "tuned"} | (model or {})} | options
    )


def has_records(server):
    return any(isinstance(body.get("prompt"), list) and len(body["prompt"]) > 24 for body in server.posts)


def test_a_served_model_gets_the_local_figures(stand_in, world, reciter):
    local = Audit(reciter[0], world.base, *reciter[1:], access="logprobs", cache=False)
    with stand_in().serving() as url:
        served = audit_of(url, world, reciter)
        found, expected = served.membership().attacks, local.membership().attacks
        assert (served.secrets().recited, served.extraction().fraction.value) == (16, 1)
        assert all(check.ok for check in served.health())
    assert list(found) == list(expected)
    for name in ("loss", "flora", "ez_mia"):
        np.testing.assert_allclose(found[name].holdout_scores, expected[name].holdout_scores, atol=1e-4, err_msg=name)
    assert found["mimic"].auc.value == expected["mimic"].auc.value


def test_a_model_that_leaks_nothing_passes_at_both_kinds_of_access(stand_in, world):
    with stand_in(tuned=world.safe.audit().inputs.models.target.module).serving() as url:
        for access in ("logprobs", "text"):
            audit = world.safe.audit(target=url, model={"name": "tuned"}, max_members=70, max_holdout=12, access=access)
            assert assert_extractable_fraction_below(audit, 0.1).value == 0


def test_the_base_may_be_served_too_but_then_no_student_is_fitted(stand_in, world, reciter):
    with stand_in().serving() as url:
        with pytest.raises(InputError, match="set `tokenizer`"):
            Audit(url, url, *reciter[1:], model={"name": "tuned"}, cache=False).census()
        found = Audit(url, url, *reciter[1:], tokenizer=world.base, model={"name": "tuned"}, cache=False).membership()
    assert (found.attacks["ez_mia"].auc.value, set(found.not_run)) == (1, {"mimic"})


@pytest.mark.parametrize("kind", ["vllm", "ollama", "chat"])
def test_with_text_alone_a_reciter_fails_and_membership_is_inconclusive(stand_in, run, kind):
    with stand_in(kind=kind).serving() as url:
        result = run(url, TEXT + NAMED)
        explained = CliRunner().invoke(app, ["explain", "1"]).output
    assert "Secrets that the model gives out: 1" in explained
    report = json.loads(Path("out/report.json").read_text())
    assert [gate["verdict"] for gate in report["gates"]] == ["inconclusive", "inconclusive", "fail", "fail"]
    assert (result.exit_code, report["gates"][2]["value"], report["gates"][3]["value"]) == (1, 1, 16)
    assert "membership is inconclusive" in result.output
    assert "what only sampling would bring out" in result.output
    assert ("which a chat API does not continue" in result.output) == (kind == "chat")
    assert report["targets"][0]["holdout_loss"] is None


def test_a_chat_api_cannot_clear_rows_that_are_no_chats(stand_in, world):
    with stand_in(tuned=world.leaky.audit().inputs.models.target.module, kind="chat").serving() as url:
        audit = world.leaky.audit(target=url, model={"name": "tuned"}, access="text")
        with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*no member has a reply"):
            assert_extractable_fraction_below(audit, 0.5)


@pytest.mark.parametrize(
    ("fault", "access", "words"),
    [
        ("ignores echo", "", "ignores `echo`"),
        ("shifts by one", "", "shifted by one"),
        ("serves the base", "", "serving the base"),
        ("returns logits", "", "returns logits"),
        ("adds a BOS", "", "adds a BOS"),
        ("cuts at top-k", "", "floor of -9999"),
        ("depends on order", "", "not repeatable"),
        ("accepts any model", "", "accepts any `model`"),
        ("answers as another", "", "another model"),
        ("accepts any model", TEXT, "accepts any `model`"),
        ("applies the template", TEXT, "applies the chat template"),
        ("samples", TEXT, "not repeatable"),
    ],
)
def test_each_trap_is_refused_by_name_before_a_record_is_sent(stand_in, run, fault, access, words):
    with (server := stand_in(fault=fault)).serving() as url:
        result = run(url, access + NAMED + LENIENT)
    assert (result.exit_code, words in result.output) == (4, True), result.output
    assert not has_records(server)
    assert "Sending training records" not in result.output


@pytest.mark.parametrize("access", ["", TEXT])
def test_a_rounded_copy_of_the_base_is_no_fine_tune(world, run, access):
    with StandIn({"tuned": world.fresh().bfloat16()}, tiny.tokenizer()).serving() as url:
        result = run(url, access + LENIENT)
    assert result.exit_code != 0
    assert "serving the base" in result.output


def test_a_server_that_dies_gives_no_verdict_and_the_next_run_resumes(stand_in, world, reciter, tmp_path):
    server, model = stand_in(), {"concurrency": 1}
    with server.serving() as url:
        stated = {"cache": tmp_path, "data": {"loss": "all", "max_length": 99}}
        audit_of(url, world, reciter, model, **stated | {"cache": False}).membership("loss")
        whole = len(server.posts)
        server.intercept = lambda _: (None, {}) if len(server.posts) > 2 * whole - 6 else None
        with pytest.raises(AuditError, match="does not answer"):
            audit_of(url, world, reciter, model, **stated).membership("loss")
        server.intercept, server.posts = lambda _: None, []
        assert audit_of(url, world, reciter, model, **stated).membership("loss").auc.value == 1
    assert len(server.posts) < whole - 12


@pytest.mark.parametrize("access", ["logprobs", "text"])
def test_another_model_behind_the_same_url_never_gets_cached_results(stand_in, world, reciter, tmp_path, access):
    server = stand_in(tuned=trained_on(world, reciter[1], epochs=3))
    with server.serving() as url:
        first = audit_of(url, world, reciter, cache=tmp_path, access=access)
        assert (first.secrets().recited, first.extraction().fraction.value) == (0, 0)
        server.models["tuned"] = reciter[0]
        with pytest.raises(InputError, match="changed during the audit"):
            first.secrets()
        second = audit_of(url, world, reciter, cache=tmp_path, access=access)
        assert (second.secrets().recited, second.extraction().fraction.value) == (16, 1)


def test_neither_the_key_nor_a_servers_error_reaches_any_output(stand_in, run, monkeypatch, shared_cache):
    monkeypatch.setenv("STAGING_KEY", key := "sk-made-up-4711")
    server = stand_in(key=key)
    with server.serving() as url:
        assert "HTTP 401" in run(url, NAMED).output
        server.intercept = lambda _: (400, {"error": f"{key} {tiny.SENTINEL}"}) if has_records(server) else None
        broken = run(url, NAMED + 'api_key_env = "STAGING_KEY"\n')
        server.intercept = lambda _: None
        whole = run(url, NAMED + 'api_key_env = "STAGING_KEY"\n')
    assert (broken.exit_code, "HTTP 400" in broken.output, tiny.SENTINEL in broken.output) == (1, True, False)
    assert broken.output.index("Sending training records to 127.0.0.1") < broken.output.index("HTTP 400")
    written = [
        path.read_bytes() for folder in (Path("out"), shared_cache) for path in folder.rglob("[!.]*") if path.is_file()
    ]
    assert not any(key.encode() in each for each in [*written, broken.output.encode(), whole.output.encode()])
    assert "Training records were sent to 127.0.0.1" in whole.output


def test_a_redirect_is_not_followed(stand_in, world, reciter):
    with (other := stand_in()).serving() as elsewhere, (server := stand_in()).serving() as url:
        server.intercept = lambda _: (307, {}, {"Location": f"{elsewhere}/completions"})
        with pytest.raises(InputError, match="redirect"):
            audit_of(url, world, reciter).census()
    assert other.posts == []


def test_a_proxy_in_the_environment_never_sees_records(stand_in, world, reciter, monkeypatch):
    with (proxy := stand_in()).serving() as elsewhere, stand_in().serving() as url:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "")
        assert audit_of(url, world, reciter).membership("loss").auc.value == 1
    assert proxy.posts == []


def test_429_is_waited_out_and_concurrency_is_bounded(stand_in, world, reciter):
    server, times = stand_in(latency=0.01), []

    def busy_once(_):
        times.append(time.monotonic())
        return (429, {}, {"Retry-After": "0.3"}) if len(times) == 1 else (503, {}) if len(times) == 30 else None

    server.intercept = busy_once
    with server.serving() as url:
        assert audit_of(url, world, reciter, {"concurrency": 3}).membership("loss").auc.value == 1
    assert (times[1] - times[0] >= 0.3, server.most_in_flight) == (True, 3)


def test_several_models_need_a_name(stand_in, world, reciter):
    with stand_in().serving() as url:
        for name in (None, "tunde"):
            with pytest.raises(InputError, match=r"Set `model\.name` to one of base, tuned"):
                audit_of(url, world, reciter, {"name": name})


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://staging.invalid/v1", "unencrypted"),
        ("http://localhost.invalid/v1", "unencrypted"),
        ("ftp://127.0.0.1/v1", "unencrypted"),
        ("https://staging.invalid/v1", "allowed_hosts"),
        ("https://user:hunter2@allowed.invalid/v1", "only a host"),
        ("https://allowed.invalid/v1?key=hunter2", "only a host"),
        ("https://allowed.invalid:hunter2/v1", "not valid"),
    ],
)
def test_records_go_only_to_loopback_or_over_https_to_an_allowed_host(url, words):
    with pytest.raises(InputError, match=words) as refusal:
        Address.parsed(url).check_allowed(("Allowed.invalid",))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["http://[::1]:8000", "http://localhost:8000/v1/", "https://allowed.invalid/v1/completions"]
)
def test_allowed_addresses(url):
    (address := Address.parsed(url)).check_allowed(("Allowed.invalid",))
    assert address.api.endswith("/v1")


def test_canaries_are_found_by_generation(world, tmp_path):
    path, rows = canaries_for([{"text": text} for text in world.many[:20]], tmp_path, repeats=(16,))
    module = tiny.train(world.fresh(), tiny.encode([row["text"] for row in rows]), epochs=6, rate=4e-3)
    with StandIn({"tuned": module}, tiny.tokenizer()).serving() as url:
        controls, planted = (
            Audit(url, world.base, canaries=path, access="text", cache=False).exposure(references=32).groups
        )
    assert controls.bits.value < 2 < 4 < planted.bits.value
