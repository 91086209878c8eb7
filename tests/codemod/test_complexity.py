"""The single-pass algorithms of `tfa-ppo migrate`."""

import ast
import difflib
import random

from tfa_ppo._codemod import diffs, readers
from tfa_ppo._codemod.scopes import Scopes


def test_parse_count_is_independent_of_shell_line_count(monkeypatch):
    def record_parse(source):
        sources.append(source)
        return original_parse(source)

    sources, original_parse = [], readers._parse
    monkeypatch.setattr(readers, "_parse", record_parse)
    program = readers.parse_file(".py", b"!echo 1\nx = 1\n" * 50)
    assert (len(program.tree.body), program.parse_errors) == (100, [])
    assert len(sources) <= 2


def test_repeated_import_is_one_binding():
    tree = ast.parse("import tf_agents\n" * 50 + "tf_agents")
    assert len(Scopes(tree).get_bindings(tree.body[-1].value)) == 1


def test_diff_equals_difflib():
    generator = random.Random(0)
    for line_count in range(40):
        old = [f"line {index}\n" for index in range(line_count)]
        new = [line.upper() if generator.random() < 0.2 else line for line in old]
        actual = diffs.format_diff("a.py", "".join(old).encode(), "".join(new).encode())
        assert actual == "".join(difflib.unified_diff(old, new, "a.py", "a.py"))
