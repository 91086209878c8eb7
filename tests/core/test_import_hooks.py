import importlib
import importlib.machinery
import importlib.util
import subprocess
import sys

import pytest

from tfa_ppo._core import import_hooks
from tfa_ppo.agents.ppo import ppo_agent
from tfa_ppo.specs import array_spec
from tfa_ppo.utils import common


def test_hook_runs_after_import_or_immediately_and_restores_loader(tmp_path, monkeypatch):
    (tmp_path / "hooked_module.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    values = []
    import_hooks.register_post_import_hook(
        "hooked_module", lambda module: values.append(module.VALUE)
    )
    assert values == []
    module = importlib.import_module("hooked_module")
    import_hooks.register_post_import_hook(
        "hooked_module", lambda module: values.append(-module.VALUE)
    )
    assert values == [3, -3]
    assert type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_modules_expose_other_modules_as_attributes():
    from tfa_ppo.networks.q_network import ts

    assert ts.__name__ == "tfa_ppo.trajectories.time_step"
    assert array_spec.common is common
    assert ppo_agent.eager_utils.__name__ == "tfa_ppo.utils.eager_utils"
    assert not hasattr(ppo_agent, "eager_util")
    with pytest.raises(AttributeError, match="no TF1 sessions"):
        _ = common.initialize_uninitialized_variables


@pytest.mark.slow
def test_gin_bindings_apply_in_any_import_order_and_in_workers():
    if not importlib.util.find_spec("gin"):
        pytest.skip("needs gin-config")
    subprocess.run([sys.executable, "-m", "tests.core.with_gin"], check=True, timeout=600)
