"""Tests that `tfa-ppo migrate --write` renames packages and changes nothing else."""

import codecs
import json
import random

import pytest

from tfa_ppo.specs import array_spec

# `X` is `tf_agents` before and `tfa_ppo` after. Everything else must stay.
RENAMED = [
    "import X\nX.specs.ArraySpec",
    "import os, X.specs, X.utils.common as c, sys\nX . specs",
    "import X as tfa; tfa.specs",
    "from X import (specs,  # tf_agents\n  utils as tf_agents_utils)",
    "from \\\n  X.specs import *",
    "try: from X.specs import array_spec\nexcept ImportError: pass",
    "import X\nname = 'é漢🙂'; X.specs; print(f'é {X.specs} {X.utils!r:>{X.x}} tf_agents.specs')",
    "import X\nprint(f'''a\n  {X.specs}\n{X.specs}''')",
    "import X\n@X.a.b\nclass A(X.b.C):\n  def f(self, a: X.c = X.d) -> 'X.e.F': return X",
    "import X\ndef f(tf_agents=X): return tf_agents.count\nself.tf_agents = f(tf_agents=1)",
    "import X\ndef f():\n  tf_agents = []\n  return [tf_agents for _ in X_]".replace("X_", "y"),
    "def f():\n  import X.specs\n  return lambda: X.specs",
    "from helpers import *\nX.specs",
    "import importlib\nimportlib.import_module('X.specs')\nimportlib.import_module('.a', 'X')",
    "from importlib import import_module as load\nload(f'X.{name}'); load(name='X.' + name)",
    "import sys\nfrom unittest import mock\n__import__('X'); sys.modules['X']; mock.patch('X.a')",
    "import my_tf_agents, tf_agents_extra, lib.tf_agents.x, reverberate\nfrom .tf_agents import a",
    '"""import tf_agents"""\n# from tf_agents import x\nlog = "tf_agents.specs"; b"tf_agents"',
    "import X\r\n\x0c\r\nif 1:\r\tX.specs\n\n\n",
    "!pip install tf_agents\r\n%matplotlib inline\r\nimport X\r\n%%time\r\nX.specs",
    "!ls\nenv = f(\n  X.specs\n  % 2)\nif env:  # why?\n  cd ..\nelse:  # why?\n  X.specs",
    "!ls\n\n# (\n!ls 'a\ntext = '''What?\n!ls\n'''\nx = 1 \\\n % X.n\nenv .f(X.specs)",
    "",
]


@pytest.mark.parametrize("template", RENAMED)
def test_only_imports_and_uses_are_renamed(rewrite_file, template):
    assert rewrite_file(template.replace("X", "tf_agents")) == template.replace("X", "tfa_ppo")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import reverb\nreverb.Table", "from tfa_ppo import reverb\nreverb.Table"),
        ("import  reverb", "import  tfa_ppo.reverb as reverb"),
        ("import os, reverb", "import os, tfa_ppo.reverb as reverb"),
        ("import reverb as rv", "import tfa_ppo.reverb as rv"),
        ("import reverb.errors", "import tfa_ppo.reverb as reverb, tfa_ppo.reverb.errors"),
        ("from reverb import Table", "from tfa_ppo.reverb import Table"),
        ("from reverb.errors import a", "from tfa_ppo.reverb.errors import a"),
        ("from audio import reverb\nreverb.wet", "from audio import reverb\nreverb.wet"),
    ],
)
def test_reverb_import_keeps_variable_name(rewrite_file, before, after):
    assert rewrite_file(before) == after


@pytest.mark.parametrize(
    "statement",
    [
        "from tf_agents.agents.td3 import td3_agent",
        "from tf_agents.agents import PPOAgent, Td3Agent",
        "import tf_agents.bandits.agents as agents",
    ],
)
def test_import_that_only_tf_agents_provides_is_unchanged(rewrite_file, migrate, statement):
    assert rewrite_file(f"import tf_agents\n{statement}") == f"import tfa_ppo\n{statement}"
    result = migrate("program.py")
    assert result.status == 1 and "(missing: 1, errors: 0, warnings: 0)" in result.out


def test_local_reverb_package_imports_are_unchanged(rewrite_file, tmp_path):
    (tmp_path / "reverb" / "rooms").mkdir(parents=True)
    (tmp_path / "reverb" / "__init__.py").touch()
    source = "from reverb.filters import comb"
    assert rewrite_file(source, "reverb/rooms/hall.py") == source


def test_reexported_tf_agents_is_reported(migrate, tmp_path):
    (tmp_path / "shared.py").write_text("import tf_agents")
    (tmp_path / "train.py").write_text("from shared import tf_agents")
    assert "train.py:1: warning: this imports tf_agents from another module" in migrate(".").out


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from X.experimental.train.utils import a, b", "from X.train.utils import a, b"),
        ("from X.experimental import train", "from X import train"),
        (
            "from X.environments import time_step as ts",
            "from X.trajectories import time_step as ts",
        ),
        ("import X.policies.policy_step as step", "import X.trajectories.policy_step as step"),
        ("from X.environments import time_step, utils", None),
        ("from X.examples.ppo import sibling as lib", "import sibling as lib"),
        ("from X.agents.ppo.examples.v2.sibling import f", "from sibling import f"),
        ("from X.examples.ppo import sibling, elsewhere", None),
        ("from X.examples.ppo import (sibling)", None),
        ("from X.utils import sibling", None),
    ],
)
def test_import_of_moved_module_is_updated(rewrite_file, tmp_path, before, after):
    (tmp_path / "sibling.py").touch()
    assert rewrite_file(before.replace("X", "tf_agents")) == (after or before).replace(
        "X", "tfa_ppo"
    )


@pytest.mark.parametrize(
    "source",
    [
        "import tf_agents.specs\ntfa_ppo = 3\nresult = tf_agents.specs",
        "try:\n import tf_agents\nexcept ImportError:\n tf_agents = None\nresult = tf_agents.specs",
        "def f():\n global tf_agents\n import tf_agents\nf()\nresult = tf_agents.specs",
        "import tf_agents\nclass A:\n tf_agents = tf_agents\nresult = A.tf_agents.specs",
        "class A:\n import tf_agents\nresult = A.tf_agents.specs",
        "import tf_agents\nresult = [tf_agents for tf_agents in [tf_agents.specs]][0]",
        "import tf_agents as tf_agents\nresult = tf_agents.specs",
        "import tf_agents\n__all__ = ['tf_agents']\nresult = globals()[__all__[0]].specs",
        "import tf_agents\ndef f(tfa_ppo): return tf_agents.specs\nresult = f(1)",
    ],
)
def test_conflicting_variable_name_preserves_behavior(rewrite_file, source):
    variables = {}
    exec(rewrite_file(source), variables)
    assert variables["result"].array_spec is array_spec


@pytest.mark.parametrize(
    ("start", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (b"# coding: latin-1\n", "latin-1"),
        (b"#!/usr/bin/python\r\n# -*- coding: cp1252 -*-\r\n", "cp1252"),
        (b"# coding: gb18030\n", "gb18030"),
    ],
)
def test_encoding_is_preserved(rewrite_file, start, encoding):
    text = "a = 'éü'; import X\r\nb = 'ß', X.specs  # ñ"
    before, after = (
        start + text.replace("X", x).encode(encoding) for x in ("tf_agents", "tfa_ppo")
    )
    assert rewrite_file(before) == after


def test_random_programs_change_only_in_package_names(rewrite_file):
    rng = random.Random(0)
    lines = ["import X.specs", "é = X.specs", "s = 'tf_agents'", "# X_", "f'ü{X}'", "o.tf_agents"]
    for _ in range(20):
        sampled_lines = [rng.choice(lines).replace("X_", "tf_agents") for _ in range(8)]
        text = "".join(line + rng.choice(["\n", "\r\n", "\r", "  \n\n"]) for line in sampled_lines)
        assert rewrite_file(text.replace("X", "tf_agents")) == text.replace("X", "tfa_ppo")


CELLS = [
    "!pip install tf_agents  # don't (\n%matplotlib inline\nimport X\nfiles = !ls tf_agents",
    "%%time\nfor _ in range(3):\n    !echo a \\\n  tf_agents\n    y = (3\n% X.n)\nX.specs",
    "%%bash\nimport tf_agents",
    "%time x = X.specs\nlen?\ncd tf_agents\nawait X.f()",
    "  from X import specs\n  text = '''\n  !é tf_agents\n  '''",
    "%%writefile a.py\nimport X",
    "def unfinished(:",
]


@pytest.mark.parametrize(
    "style", [{"indent": 1, "ensure_ascii": False}, {"separators": (",", ":")}, {"indent": "\t"}]
)
@pytest.mark.parametrize("as_lines", [True, False])
def test_notebook_rewrite_preserves_other_bytes(rewrite_file, style, as_lines):
    def create_notebook(name):
        cells = [{"cell_type": "markdown", "source": ["import tf_agents"]}]
        for template in CELLS:
            source = template.replace("X", name)
            cells.append(
                {
                    "outputs": [{"text": ["import tf_agents\n"], "source": "import tf_agents"}],
                    "source": source.splitlines(keepends=True) if as_lines else source,
                    "cell_type": "code",
                }
            )
        return json.dumps({"cells": cells, "n": 1.0}, **style).replace("\n", "\r\n")

    assert rewrite_file(create_notebook("tf_agents"), "a.ipynb") == create_notebook("tfa_ppo")


def test_notebook_format_3_is_rewritten(rewrite_file):
    text = json.dumps({"worksheets": [{"cells": [{"cell_type": "code", "input": "import X"}]}]})
    assert rewrite_file(text.replace("X", "tf_agents"), "a.ipynb") == text.replace("X", "tfa_ppo")


def test_gin_imports_and_selectors_are_rewritten(rewrite_file):
    template = """\ufeff# import tf_agents
import X.environments.suite_gym
from X.agents.ppo import ppo_agent as é
include 'tf_agents/a.gin'
train/X.agents.ppo.ppo_agent.PPOAgent.num_epochs = 3
run.loaders = [@X.environments.suite_gym.load,  # tf_agents.a.b
    @tf_agents/X.networks.value_network.ValueNetwork(), %tf_agents, 'tf_agents.a.b']
X.agents.ppo.ppo_agent.PPOAgent:
  use_gae = True
tf_agents.AverageReturnMetric.buffer_size = 5
run.metric = @tf_agents.AverageReturnMetric()
my.tf_agents.f.lambda = 1
""".replace("\n", "\r\n")
    before, after = template.replace("X", "tf_agents"), template.replace("X", "tfa_ppo")
    assert rewrite_file(before, "a.gin") == after
