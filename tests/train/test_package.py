"""`tfa_ppo.train` is both the released function and TF-Agents' package."""

import inspect
import pickle
import pydoc
import subprocess
import sys

import pytest

import tfa_ppo
from tfa_ppo.errors import UserError
from tfa_ppo.training.engine import loop


def test_package_is_callable_like_train_function():
    import tfa_ppo.train.actor
    from tfa_ppo import train
    from tfa_ppo.train import actor

    assert train is tfa_ppo.train and train.Actor is actor.Actor
    assert inspect.signature(train) == inspect.signature(loop.train)
    text = pydoc.render_doc(train, renderer=pydoc.plaintext)
    assert "train(config, callback=None, *, verbose=True)" in text and "Ctrl-C" in text
    assert pickle.loads(pickle.dumps(train)) is train
    with pytest.raises(UserError, match="train takes a PPOConfig"):
        train(config="CartPole-v1", verbose=False)


def test_submodules_are_accessible_as_attributes():
    assert tfa_ppo.train.utils.train_utils.create_train_step().numpy() == 0


@pytest.mark.parametrize("first", ["from tfa_ppo import train", "import tfa_ppo.train.utils"])
def test_either_import_order_keeps_function_and_loads_no_tensorflow(first):
    code = f"""{first}
import inspect, sys, tfa_ppo.train.interval_trigger
from tfa_ppo import train
assert train is tfa_ppo.train and train.interval_trigger.IntervalTrigger
assert list(inspect.signature(train).parameters)[:2] == ["config", "callback"]
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
