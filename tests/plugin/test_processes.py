"""What can only be seen from outside a process: imports, secrecy, workers and signals."""

import json
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.conftest import records_scored

AUDIT = ["--privacy-audit", "--privacy-report=out"]
REPORT_IMPORTS = (
    "import sys\ndef pytest_unconfigure():\n    print('IMPORTED', *{m.partition('.')[0] for m in sys.modules})"
)
ONE_GATE = '[[gates]]\nattack = "flora"\nmetric = "auc"\nbelow = 0.65\n'


def imported(result):
    return set(next(line for line in result.outlines if line.startswith("IMPORTED")).split())


def test_an_unrelated_run_imports_only_us_and_the_standard_library(pytester):
    pytester.makepyfile(conftest=REPORT_IMPORTS, test_a="def test_a(): assert True")
    without = imported(pytester.runpytest_subprocess("-p", "no:pytest_pandora_audit"))
    pytester.makepyfile(test_a="from pandora_audit import assert_auc_below\ndef test_a(): assert True")
    result = pytester.runpytest_subprocess("-p", "pytest_pandora_audit")
    result.assert_outcomes(passed=1)
    assert imported(result) - without - sys.stdlib_module_names == {"pandora_audit", "pytest_pandora_audit"}


def test_workers_share_the_scoring_and_a_repeat_needs_no_torch_even_with_a_new_limit(pytester, world, own_cache):
    pytester.makeconftest(REPORT_IMPORTS)
    (pytester.path / "pandora-audit.toml").write_text(ONE_GATE + '[[gates]]\nmetric = "tpr"\nbelow = 0.05\n')
    flags = [*AUDIT, *world.leaky_lora.flags()]
    parallel = pytester.runpytest_subprocess(*flags, "-n", "2")
    parallel.assert_outcomes(failed=2)
    parallel.stderr.fnmatch_lines(["pandora-audit: Scoring *: 100%"])
    assert records_scored(own_cache) == [120, 120]
    gates = json.loads(Path("out/report.json").read_text())["gates"]

    (pytester.path / "pandora-audit.toml").write_text(ONE_GATE + '[[gates]]\nmetric = "tpr"\nbelow = 0.5\n')
    repeat = pytester.runpytest_subprocess(*flags)
    assert (repeat.ret, parallel.ret) == (1, 1)
    assert not imported(repeat) & {"torch", "transformers", "sklearn"}
    assert [gate["value"] for gate in json.loads(Path("out/report.json").read_text())["gates"]] == [
        gate["value"] for gate in gates
    ]


SECRETS = """
import json, logging, warnings, pytest
@pytest.fixture(scope="session")
def member_set():
    return [json.loads(line) | {{"patient": f"{sentinel}{{n}}"}} for n, line in enumerate(open({members!r}))]
@pytest.fixture(scope="session")
def holdout_set():
    return [json.loads(line) | {{"patient": f"other{sentinel}{{n}}"}} for n, line in enumerate(open({holdout!r}))]
@pytest.fixture(scope="session", autouse=True)
def a_library_that_talks(member_set):
    from pandora_audit.models.local import scoring
    original = scoring.summarise
    def talkative(network, hidden, targets, **options):
        quoted = member_set[0]["text"], [987654321]
        warnings.warn(str(quoted))
        logging.getLogger("library").error(quoted)
        {trouble}
        return original(network, hidden, targets, **options)
    scoring.summarise = talkative
"""


@pytest.mark.parametrize(
    ("trouble", "workers", "status"),
    [("pass", [], 1), ("raise ValueError(quoted)", ["-n", "1"], 1), ("raise KeyboardInterrupt(quoted)", [], 2)],
)
def test_no_output_holds_text_token_ids_or_group_ids(pytester, world, own_cache, trouble, workers, status):
    subject = world.leaky
    pytester.makeconftest(SECRETS.format(sentinel=tiny.SENTINEL, trouble=trouble, **vars(subject)))
    pytester.makepyfile(
        "def test_own(privacy_audit, member_set):\n    assert privacy_audit.membership('loss').auc.high < 0"
    )
    (pytester.path / "pandora-audit.toml").write_text('[data]\ngroup = "patient"')
    noisy = [
        "-l",
        "--full-trace",
        "-vv",
        "-rA",
        "--junitxml=out/junit.xml",
        "-o",
        "junit_logging=all",
        "--log-level=DEBUG",
    ]
    result = pytester.runpytest_subprocess(*AUDIT, *subject.flags(members=None, holdout=None), *noisy, *workers)
    written = [
        path.read_text(errors="replace") for path in [*Path("out").iterdir(), *own_cache.rglob("*")] if path.is_file()
    ]
    everything = "\n".join([*result.outlines, *result.errlines, *written])
    assert result.ret == status
    assert json.loads(Path("out/report.json").read_text())["verdict"] == (
        "fail" if trouble == "pass" else "inconclusive"
    )
    assert ("stopped on ValueError" in everything) == ("ValueError" in trouble)
    assert tiny.SENTINEL not in everything
    assert "987654321" not in everything


def test_a_crashed_worker_is_not_a_pass(pytester, world):
    pytester.makeconftest("import os\ndef pytest_runtest_call():\n    os._exit(0)")
    (pytester.path / "pandora-audit.toml").write_text(ONE_GATE)
    world.safe.audit(cache=True).census()
    result = pytester.runpytest_subprocess(*AUDIT, *world.safe.flags(), "-n", "1")
    assert (result.ret, json.loads(Path("out/report.json").read_text())["verdict"]) == (1, "inconclusive")
