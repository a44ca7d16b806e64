import re
import shlex

import pytest

from tests.helpers import ROOT, read_summary

README = (ROOT / "README.md").read_text()


def test_the_readmes_commands_and_python_example_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "datasets").symlink_to(ROOT / "datasets")
    commands = re.findall(r"(?m)^fast-trainer (.*)$", README.replace("\\\n", ""))
    assert [command.split()[0] for command in commands] == ["import", "train", "predict"]
    for command in commands:
        cli(*shlex.split(command))
    assert len((tmp_path / "runs" / "predictions.csv").read_text().splitlines()) == 61
    assert read_summary(tmp_path / "runs" / "first")["test"]["accuracy"] >= 0.8

    (example,) = re.findall(r"(?s)```python\n(.*?)```", README)
    names = {}
    exec(example, names)
    assert names["loss"].isfinite()


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
