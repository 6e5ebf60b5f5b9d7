import io
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from pandora_audit.audit.results import Request
from pandora_audit.gates.wording import odds
from pandora_audit.reports.findings import describe
from pandora_audit.reports.html import render_html
from pandora_audit.reports.progress import Display
from pandora_audit.reports.schema import Report
from pandora_audit.reports.text import render_markdown, render_terminal
from pandora_audit.run.conclusion import conclude
from pandora_audit.run.loop import Outcome, findings_of, run_task
from pandora_audit.run.policy import Flags
from pandora_audit.run.run import Run
from pandora_audit.stats.roc import Roc

NAME = '<img src=x onerror="go()">|[a](https://example.com)\x1b[2J'


def report_on(subject, folder, name, holdout=True):
    data = {"base": subject.base, "members": [subject.members], "holdout": [subject.holdout] * holdout}
    run = Run(Flags(folder, targets=[subject.target], **data))
    run.audit(run.names[0]).name = name
    outcomes = [run_task(task, run.audit) for task in run.tasks]
    return conclude(run, [*outcomes, Outcome(findings=findings_of(run.audits))], folder)


@pytest.fixture
def report(world, tmp_path):
    return report_on(world.leaky, tmp_path, NAME)


def test_the_page_is_one_inert_file_that_answers_in_plain_words(report):
    tags, page = [], render_html(report)
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not [
        tag for tag, attributes in tags if tag in ("script", "img", "link") or {"src", "href"} & attributes.keys()
    ]
    assert [tag for tag, _ in tags].count("svg") == 3
    first_screen = page[: page.index("<h2")]
    for words in (
        "Do not release",
        "record was used?",
        "recover its words?",
        "of your 60 rows",
        "not tested",
    ):
        assert words in first_screen
    assert "A pass is evidence" not in page


def test_names_stay_text_in_markdown_and_the_terminal(report):
    markdown = render_markdown(report)
    assert not re.search(r"(?<!\\)(<img|\[a|://)|\x1b", markdown)
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in markdown.split("\n\n")[1].splitlines()}) == 1
    assert "\x1b" not in "".join(render_terminal(report, details=True))


def test_the_json_is_the_whole_report(report, tmp_path):
    assert Report.model_validate_json((tmp_path / "report.json").read_text()) == report


def test_what_was_not_measured_is_not_shown_as_safe(world, tmp_path):
    report = report_on(world.safe, tmp_path, "model", holdout=False)
    assert [(gate.verdict, gate.value) for gate in report.gates] == [("inconclusive", None)] * 2 + [("pass", 0)] * 2
    assert "Undecided" in render_html(report)
    assert "within limits" not in render_html(report)


def test_odds():
    assert [odds(share) for share in (0.663, 0.01, 0.22, 0.9)] == [
        "about 2 in 3",
        "about 1 in 100",
        "about 1 in 5",
        "about 9 in 10",
    ]


@pytest.mark.parametrize("ci", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_ci(monkeypatch, ci):
    stream = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setenv("CI", "true" if ci else "")
    monkeypatch.setenv("TERM", "xterm")
    display = Display(stream)
    for done in range(1001):
        display("Scoring", done, 1000)
    assert (stream.getvalue() == "pandora-audit: Scoring: 0%\npandora-audit: Scoring: 100%\n") == ci
    assert ("\r" in stream.getvalue()) != ci


def test_a_stack_that_read_the_weights_is_never_reported_as_served(leaky_audit):
    """Under a minor reading nothing is stacked, and that reading may have the highest TPR."""
    results = leaky_audit.results(Request("ensemble"))
    stack = results.membership
    weaker = replace(stack, roc=Roc.of(stack.member_scores, stack.member_scores + 1e-3))
    both = replace(weaker, other_readings=(replace(stack, access="logprobs", other_readings=()),))
    assert describe(replace(results, measured={"ensemble": both})).attacks["ensemble"].access == "weights"
