import functools

import pytest

from drivers import cartpole, cartpole_py_buffer, cartpole_tf_buffer


# Compiling costs more than these short runs gain, so only the wrapped loop uses XLA here.
@pytest.mark.parametrize(
    ("program", "reader", "jit_compile"),
    [
        (cartpole_py_buffer, "gather_all", "off"),
        (cartpole_py_buffer, "as_dataset", "off"),
        (cartpole_tf_buffer, "gather_all", "auto"),
        (cartpole_tf_buffer, "as_dataset", "off"),
    ],
)
def test_manual_training_loop_solves_cartpole(program, reader, jit_compile, monkeypatch):
    agent = functools.partial(cartpole.PPOClipAgent, jit_compile=jit_compile)
    monkeypatch.setattr(cartpole, "PPOClipAgent", agent)
    assert program.main(reader) >= 475
