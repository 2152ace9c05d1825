"""The report of a run: one HTML page that needs nothing beside it."""

from jinja2 import Environment

from netwright.formats.native.folder import RunFolder
from netwright.report.logs import read_findings


def render(folder: RunFolder) -> str:
    page = "<!doctype html><ul>{% for said in findings %}<li>{{ said.finding }}{% endfor %}</ul>"
    return Environment(autoescape=True).from_string(page).render(findings=read_findings(folder))
