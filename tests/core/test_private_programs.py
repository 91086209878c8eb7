"""Equal traces share a name, and so one XLA program. A failure means that an upgrade broke that."""

import gc

import keras
import pytest
import tensorflow as tf

from tfa_ppo._core.private_api import call_flat
from tfa_ppo._core.private_api.programs import rename_by_content_hash


def make_trace(start, step=1.0, flipped=False):
    """Returns a renamed trace and its variable: a conditional in a loop, with a new Keras layer."""
    total, layer = tf.Variable(start), keras.layers.ReLU()

    def body(x):
        next_x = tf.cond(x > 0, lambda: layer(x) + step, lambda: x)
        total.assign(next_x - total if flipped else total - next_x)
        return [next_x]

    def run_loop(x):
        tf.while_loop(lambda x: x < 3, body, [x])
        return total.read_value()

    trace = tf.function(run_loop, autograph=False, jit_compile=True).get_concrete_function(
        tf.TensorSpec([])
    )
    rename_by_content_hash(trace)
    return trace, total


def test_equal_traces_share_name_and_keep_separate_variables():
    (first, a), (second, b) = make_trace(10.0), make_trace(20.0)
    assert first.name == second.name, "Each agent would be compiled, and kept, again."
    assert [call_flat(trace, [tf.ones([])]) for trace in (first, second)] == [5, 15]
    assert (a.numpy(), b.numpy()) == (5, 15)


@pytest.mark.parametrize(("change", "result"), [({"step": 2.0}, 7), ({"flipped": True}, 11)])
def test_different_nested_constant_or_edge_changes_program(change, result):
    (first, _a), (second, _b) = make_trace(10.0), make_trace(10.0, **change)
    assert [call_flat(trace, [tf.ones([])]) for trace in (first, second)] == [5, result]


def test_trace_runs_in_graph_after_duplicate_is_deleted():
    duplicate, (trace, _total) = make_trace(10.0), make_trace(20.0)
    del duplicate
    gc.collect()
    assert call_flat(trace, [tf.ones([])]) == 15
    outer = tf.function(lambda: call_flat(trace, [tf.ones([])])).get_concrete_function()
    assert outer() == 10
    library = outer.graph.as_graph_def().library
    assert trace.name.decode() in {function.signature.name for function in library.function}
