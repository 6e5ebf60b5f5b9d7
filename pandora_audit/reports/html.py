"""`report.html`: one file with no script and no outside resource. Every value is escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from pandora_audit.gates import wording
from pandora_audit.reports import charts, coverage, plain_words, tables
from pandora_audit.reports.schema import Report


def render_html(report: Report) -> str:
    loader = PackageLoader("pandora_audit.reports", "templates")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.get_template("report.html")
    return template.render(
        report=report, tables=tables, coverage=coverage, words=plain_words, charts=charts, wording=wording
    )
