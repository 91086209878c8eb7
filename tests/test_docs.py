"""Runs every `python` block of the manual, parses its commands, and checks its links."""

import importlib
import pathlib
import re
import shlex

import pytest
from absl.flags import FlagValues

from tfa_ppo.cli import flags

ROOT = pathlib.Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def list_snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(list_snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    namespace = {"__name__": "__main__"}
    for snippet in list_snippets(page):
        exec(compile(snippet, page.name, "exec", dont_inherit=True), namespace)


def test_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "".join(page.read_text("utf-8") for page in PAGES)
    commands = re.findall(r"^    tfa-ppo (.*)", text, re.M)
    assert commands
    for command in commands:
        name, *arguments = shlex.split(command, comments=True)
        module, values = importlib.import_module(f"tfa_ppo.cli.{name}"), FlagValues()
        module.define_flags(values)
        arguments = [
            argument for argument in arguments if not argument.startswith("--flagfile=runs/")
        ]
        assert not flags.parse(values, arguments) or hasattr(module, "POSITIONAL"), command


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_linked_headings_exist():
    links = [
        (page, target, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text("utf-8"))
    ]
    assert links
    broken_links = [
        f"{page.name}: {target}#{anchor}"
        for page, target, anchor in links
        if anchor not in list_anchors(page.parent / target if target else page)
    ]
    assert broken_links == []


def test_link_targets_exist_and_readme_links_every_page():
    linked = {}
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
        targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
        linked[page] = {(page.parent / target).resolve() for target in targets}
    assert [path for paths in linked.values() for path in paths if not path.exists()] == []
    assert set(PAGES) - linked[ROOT / "README.md"] == {ROOT / "README.md"}
