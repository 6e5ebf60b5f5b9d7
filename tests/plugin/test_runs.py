"""Whole pytest runs. Each asserts the outcomes, the exit code and the message together."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.models.local import loading

FLORA = '[[gates]]\nattack = "flora"\nmetric = "auc"\nbelow = 0.65\n'
USER_TEST = """
from pandora_audit import assert_ez_mia_auc_below
def test_mine(privacy_audit):
    assert_ez_mia_auc_below(privacy_audit, 0.65)
"""


def audit(pytester, *arguments):
    return pytester.runpytest("--privacy-audit", "--privacy-report=out", *arguments)


def report_of(pytester):
    return json.loads((pytester.path / "out" / "report.json").read_text())


def policy(pytester, text):
    (pytester.path / "pandora-audit.toml").write_text(text)


def test_default_gates_fail_a_leaky_model_with_no_files_at_all(pytester, world, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(pytester.path / "summary.md"))
    result = audit(pytester, *world.leaky.flags(), "--junitxml=junit.xml")
    result.assert_outcomes(failed=3, passed=1)  # its rows hold no secret
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["FAIL  leaky: strongest (*) AUC is 1.000*", "*Details: out/report.html", "*over a limit for serving*"]
    )
    report = report_of(pytester)
    assert (report["format"], report["verdict"]) == (1, "fail")
    assert [(gate["metric"], gate["limit"]) for gate in report["gates"]] == [
        ("auc", 0.65),
        ("tpr", 0.05),
        ("extractable_fraction", 0.01),
        ("secrets", 1),
    ]
    assert "update_trace" in report["targets"][0]["strongest_set"]
    assert report["targets"][0]["hashes"].keys() >= {"target", "base", "members", "holdout"}
    properties = ElementTree.parse(pytester.path / "junit.xml").findall(".//property[@name='privacy_verdict']")
    assert [each.get("value") for each in properties] == ["fail"] * 3 + ["pass"]
    assert (pytester.path / "summary.md").read_text() == (pytester.path / "out" / "report.md").read_text()


def test_default_gates_pass_a_lightly_trained_model_beside_the_users_tests(pytester, world):
    pytester.makepyfile(USER_TEST)
    pytester.makeini("[pytest]\nfilterwarnings = error\n")
    result = audit(pytester, *world.safe.flags())
    result.assert_outcomes(passed=5)
    assert (result.ret, report_of(pytester)["verdict"]) == (0, "pass")
    result.stdout.fnmatch_lines(["*within limits for serving and for publishing*"])


def test_an_adapter_that_is_within_limits_for_serving_but_not_for_publishing(pytester, world):
    policy(pytester, '[[gates]]\nmetric = "auc"\nbelow = 0.76\n')
    result = audit(pytester, *world.light_lora.flags(base=None))
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "*Without the weights, the strongest*",
            "*not fully tested for serving; over a limit for publishing*",
            "*Serve the model without*",
        ]
    )
    page = (pytester.path / "out" / "report.html").read_text()
    assert "update_trace, knowing no members" in page
    assert "With the weights but no other training record, they pick out" in page
    policy(pytester, 'access = "logits"\n[[gates]]\nmetric = "auc"\nbelow = 0.76\n')
    assert audit(pytester, *world.light_lora.flags(base=None)).ret == 0


def test_without_the_flag_tests_are_skipped_with_its_name(pytester):
    pytester.makepyfile(USER_TEST)
    result = pytester.runpytest("-rs")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["*needs --privacy-audit*"])


def test_several_targets_from_a_policy_in_another_folder(pytester, world):
    folder = pytester.mkdir("release")
    shutil.copy(world.leaky.members, folder / "train.jsonl")
    shutil.copytree(world.leaky.target, folder / "full")
    (folder / "pyproject.toml").write_text(f"""
[tool.pandora-audit]
base = "{world.base}"
members = ["train.*"]
holdout = "{world.leaky.holdout}"
targets = {{ full = "full", other = "{world.safe.target}" }}
gates = [
  {{ attack = "min_k", options = {{ k = 0.1 }}, metric = "auc", below = 0.75 }},
  {{ metric = "leaks_less", target = "other", than = "full" }},
]""")
    pytester.makepyfile("""
        from pandora_audit import assert_leaks_less
        def test_each(target_model, member_set, canary_set):
            assert target_model.module.config.model_type == "llama"
            assert (len(member_set), canary_set) == (60, None)
        def test_pair(privacy_audits):
            assert_leaks_less(privacy_audits["other"], than=privacy_audits["full"])
    """)
    result = audit(pytester, "--privacy-config=release/pyproject.toml")
    result.assert_outcomes(failed=1, passed=5)
    result.stdout.re_match_lines([r".*Most exposed: train.jsonl rows", r"\s+full\s+other", r"Holdout loss\s+\d"])
    narrowed = audit(pytester, "--privacy-config=release/pyproject.toml", "--privacy-target=full", "-k", "gate")
    narrowed.assert_outcomes(failed=1, deselected=2)


def test_a_trainers_folder_gives_risk_by_epoch(pytester, world):
    for step, source in ((5, world.safe.target), (40, world.leaky.target)):
        folder = shutil.copytree(source, pytester.path / "run" / f"checkpoint-{step}")
        (folder / "trainer_state.json").write_text(json.dumps({"epoch": step / 5}))
    policy(pytester, FLORA.replace("0.65", "0.75"))
    result = audit(pytester, *world.leaky.flags(target="run"))
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.re_match_lines([r"\s+run/checkpoint-5\s+run/checkpoint-40", r"Model.*epoch 1\s.*epoch 8"])


@pytest.mark.parametrize("folder", [".", "checks/deep"])
def test_a_conftest_supplies_live_models_records_and_an_attack(pytester, world, folder, request):
    request.addfinalizer(lambda: ATTACKS.pop("mine"))
    policy(pytester, FLORA.replace("flora", "mine"))
    pytester.makeini("[pytest]\npython_functions = check_*\n")
    conftest = f"""
        import datasets, pytest
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from pandora_audit import attack
        attack("mine")(lambda target: -target.loss)
        @pytest.fixture(scope="session")
        def target_model():
            model = AutoModelForCausalLM.from_pretrained({world.leaky.target!r})
            return model, AutoTokenizer.from_pretrained({world.base!r})
        @pytest.fixture(scope="session")
        def base_model():
            return {world.base!r}
        @pytest.fixture(scope="session", name="member_set")
        def members():
            return {world.few!r}
        @pytest.fixture(scope="session")
        def holdout_set():
            return datasets.Dataset.from_dict({{"text": {world.unseen_few!r}}})
    """
    pytester.makepyfile(**{f"{folder}/conftest": conftest, f"{folder}/test_other": "def check_other(): assert True"})
    result = audit(pytester)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["FAIL  target: mine AUC is 1.000*"])


@pytest.mark.parametrize(
    ("arguments", "conftest"),
    [
        (["-k", "unrelated"], ""),
        (["-k", "nothing_at_all"], ""),
        (["--deselect=pandora-audit"], ""),
        (["--setup-only"], ""),
        ([], "import pytest\ndef pytest_runtest_setup(item):\n    pytest.skip()"),
        ([], "import pytest\ndef pytest_runtest_setup(item):\n    pytest.exit('early', 0)"),
    ],
)
def test_a_gate_that_did_not_run_is_never_a_pass(pytester, world, arguments, conftest):
    policy(pytester, FLORA)
    pytester.makepyfile(conftest=conftest, test_other="def test_unrelated(): assert True")
    result = audit(pytester, *world.safe.flags(), *arguments)
    assert (result.ret, report_of(pytester)["verdict"]) == (1, "inconclusive")
    result.stdout.fnmatch_lines(["*The gate safe-flora-auc did not run*"])


def test_rerunning_only_what_failed_is_not_a_pass(pytester, world):
    policy(pytester, FLORA + FLORA.replace("0.65", "0.4"))
    audit(pytester, *world.safe.flags()).assert_outcomes(passed=1, failed=1)
    policy(pytester, FLORA + FLORA.replace("0.65", "0.7"))
    result = audit(pytester, *world.safe.flags(), "--lf")
    assert (result.ret, result.parseoutcomes()["passed"]) == (1, 1)


@pytest.mark.parametrize(
    "test",
    [
        "def test_nothing(privacy_audit): assert True",
        USER_TEST.replace("def test", "import pytest\n@pytest.mark.xfail\ndef test"),
        USER_TEST.replace(
            "    assert_ez", "    import contextlib\n    with contextlib.suppress(AssertionError): assert_ez"
        ),
    ],
)
def test_nothing_audited_or_a_failure_swallowed_exits_1(pytester, world, test):
    policy(pytester, "gates = []")
    pytester.makepyfile(test)
    result = audit(pytester, *world.leaky.flags())
    assert (result.ret, result.parseoutcomes().get("failed")) == (1, None)


def test_every_problem_is_listed_before_any_weights_load_and_no_old_report_survives(pytester, world, monkeypatch):
    subject = world.leaky
    monkeypatch.delattr(loading, "load")
    pytester.mkdir("out").joinpath("report.json").write_text('{"verdict": "pass"}')
    policy(pytester, 'max_member = 5\n[data]\nlos = "all"\n' + FLORA.replace("flora", "flore"))
    result = audit(pytester, *subject.flags(target="./absent", members="absent.jsonl"))
    assert result.ret == 4
    for words in [
        "`max_members`?",
        "`data.los`. Did you mean `loss`?",
        "`flora`?",
        "no model folder",
        "matches absent.jsonl",
    ]:
        assert words in result.stderr.str()
    assert not list((pytester.path / "out").iterdir())

    policy(pytester, "")
    pytester.makefile(".jsonl", bad='{"text": "a b"}\n{"text": ', empty="")
    result = audit(pytester, *subject.flags(members="bad.jsonl", holdout="empty.jsonl"))
    assert result.ret == 4
    result.stderr.fnmatch_lines(["*empty.jsonl holds no records*", "*bad.jsonl row 2 is not valid JSON*"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "No target is set"),
        ('[[gates]]\nmetric = "auc"', r"`gates\[1\]`: a gate on auc needs `below`"),
        (FLORA + "fpr = 0.1", "`fpr` means nothing to a gate on auc"),
        (FLORA + 'target = "lroa"\n[targets]\nlora = "./x"', "Did you mean `lora`"),
        (FLORA.replace("0.65", "nan"), "finite number"),
        ("gates = [", "not valid TOML"),
        ("[tool.pandora_audit]", "Did you mean `pandora-audit`"),
    ],
)
def test_bad_policies(pytester, text, words):
    policy(pytester, text)
    result = audit(pytester)
    assert result.ret == 4
    assert re.search(words, result.stderr.str())


def test_the_baseline_workflow(pytester, world):
    policy(pytester, "max_members = 200\nmax_holdout = 200\n" + FLORA)
    flags, path = [*world.safe.flags(), "--privacy-baseline=baseline.json"], pytester.path / "baseline.json"
    assert audit(pytester, *flags).ret == 1
    assert audit(pytester, *flags, "--privacy-update-baseline", "-k", "baseline").ret == 1
    assert not path.exists()
    assert audit(pytester, *flags, "--privacy-update-baseline").ret == 0
    audit(pytester, *flags).assert_outcomes(passed=2)

    policy(pytester, "max_members = 200\nmax_holdout = 200\n" + FLORA.replace("0.65", "0.4"))
    audit(pytester, *flags).assert_outcomes(passed=1, failed=1)
