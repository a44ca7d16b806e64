import fnmatch
import tomllib

from bs4 import BeautifulSoup

from fast_trainer.report._page import page
from fast_trainer.report._results import RunResults
from tests.helpers import ROOT


def run_named(name, **rows):
    epoch = {"epoch": 1, "loss": 1, "seconds": 1, "valid": {}, "stage_seconds": {"forward": 1}, **rows}
    return RunResults(name, name, "multiclass", name, {name: name}, [[epoch]], None)


def test_template_syntax_and_markup_in_a_name_stay_text():
    name = "{{ 6 * 7 }} {% raw %} <b>'\"&amp;"
    text = page([], [run_named(name)])
    soup = BeautifulSoup(text, "html.parser")
    assert text.startswith("<!doctype html>") and soup.b is None
    assert (soup.title.text, soup.h3.text, soup.a.text) == (f"Report on {name}", name, name)
    assert [cell.text for cell in soup.select("details td")] == [name, name]


def test_a_tier_keeps_its_colour_when_another_is_empty():
    soup = BeautifulSoup(page([], [run_named("run", local_rows=3, remote_rows=1)]), "html.parser")
    bar, legend = soup.select(".bar")[-1], soup.select(".legend")[-1]
    assert [(piece["title"], piece["style"]) for piece in bar("span")] == [
        ("local", "width: 75.00%; background: #0072b2"),
        ("remote", "width: 25.00%; background: #009e73"),
    ]
    assert [(entry.text, entry.span["style"][-7:]) for entry in legend("li")] == [
        ("local 3 (75%)", "#0072b2"),
        ("remote 1 (25%)", "#009e73"),
    ]


def test_the_template_is_package_data():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    assert any(fnmatch.fnmatch("report/page.html.jinja", pattern) for pattern in patterns["fast_trainer"])
