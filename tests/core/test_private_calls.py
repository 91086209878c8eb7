"""`common.function` behaves like `tf.function`, on the first call and on the fast path."""

import collections
import copy

import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo._core.private_api import calls
from tfa_ppo.utils import common

Pair = collections.namedtuple("Pair", "left right")
ONE, TWO = tf.constant(1.0), tf.constant(2.0)


@pytest.fixture
def fast_path_calls(monkeypatch):
    recorded_calls, original_call = [], calls._FastPath.__call__

    def record_call(self, tensors):
        recorded_calls.append(self)
        return original_call(self, tensors)

    monkeypatch.setattr(calls._FastPath, "__call__", record_call)
    return recorded_calls


def test_fast_path_maps_each_tensor_to_its_input(fast_path_calls):
    @common.function
    def combine_digits(pair, scale=10, *, named, unused=None):
        number = 0.0
        for digit in (pair.left, pair.right[0], named["z"], named["a"]):
            number = scale * number + digit
        return {"number": number, "nothing": None, "pair": Pair((), number)}

    combine_digits(named={"z": ONE, "a": ONE}, pair=Pair(ONE, [ONE]))  # One tensor for four inputs.
    a, b, c, d = tf.unstack([1.0, 2.0, 3.0, 4.0])
    actual = combine_digits(named={"z": c, "a": d}, pair=Pair(a, [b]))
    assert actual == {"number": 1234, "nothing": None, "pair": Pair((), 1234)}
    assert len(fast_path_calls) == 1, "TensorFlow's dispatch changed; the fast path was not used."
    for _ in range(2):
        assert combine_digits(Pair(a, [b]), 100, named={"a": d, "z": c})["number"] == 1020304
    assert len(fast_path_calls) == 2


def test_fast_path_distinguishes_shapes_dtypes_and_constants():
    function = common.function(lambda x, tag: (x + x, tf.constant(repr(tag))))
    for _ in range(2):
        for x in (ONE, tf.ones([2]), tf.ones([3]), tf.ones([2], tf.int64), np.ones(4, np.float32)):
            for tag in (1, "1", None, 0.5):
                doubled, text = function(x, tag)
                assert (doubled.dtype, doubled.shape, text) == (x.dtype, x.shape, repr(tag))
                assert np.all(doubled == 2)


def test_fast_path_preserves_variables_gradients_and_eager_mode():
    weight, runs = tf.Variable(3.0), []
    function = common.function()(lambda x: (runs.append(1), weight * x)[1])
    assert [function(ONE), function(TWO)] == [3, 6]
    weight.assign(5.0)
    with tf.GradientTape() as tape:
        product = function(TWO)
    assert (function(TWO), tape.gradient(product, weight), len(runs)) == (10, 2, 1)
    assert tf.function(function, autograph=False)(TWO) == copy.copy(function)(TWO) == 10
    tf.config.run_functions_eagerly(True)
    try:
        function(TWO)
    finally:
        tf.config.run_functions_eagerly(False)
    assert len(runs) == 2


def test_methods_create_variables_once_per_instance_and_are_exportable(tmp_path):
    class Counter(tf.Module):
        total = None

        @common.function
        def add(self, amount):
            if self.total is None:
                self.total = tf.Variable(amount)  # It starts from an input.
            return self.total.assign_add(amount)

    first, second = Counter(), Counter()
    assert [first.add(ONE), second.add(TWO), first.add(ONE), first.add(TWO)] == [2, 4, 3, 5]
    tf.saved_model.save(first, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).add(ONE) == 6


def test_infrequent_traces_log_no_retracing_warning(caplog):
    function = common.function(lambda x, tag: x + tag)
    for tag in range(6):
        for _ in range(5):
            function(ONE, tag)
    assert "retracing" not in caplog.text


def test_seeded_samples_match_tf_function():
    def sample_values(wrap):
        tf.random.set_seed(0)
        function = wrap(lambda: tf.random.uniform([]))
        return [float(function()) for _ in range(3)]

    assert sample_values(common.function) == sample_values(tf.function)


def test_small_loop_runs_single_threaded_and_raises_assertion_errors(fast_path_calls):
    total = tf.Variable(0.0)

    @common.function
    def count_to(limit):
        def step(number):
            total.assign_add(tf.numpy_function(np.square, [number], tf.float32))
            return [number + 1]

        tf.debugging.Assert(limit < 10, ["limit exceeded"])
        tf.while_loop(lambda number: number <= limit, step, [ONE])

    count_to(TWO), count_to(TWO + 1)
    assert total == 5 + 14
    assert calls._SINGLE_THREADED_EXECUTOR in fast_path_calls[0]._attributes
    with pytest.raises(tf.errors.InvalidArgumentError, match="limit exceeded"):
        count_to(TWO * 5)


def test_stateful_blocking_or_large_graphs_stay_multithreaded():
    numbers, inner = iter(tf.data.Dataset.range(3)), tf.function(tf.square)
    compiled = tf.function(tf.square, jit_compile=True)

    def is_supported(body):
        def run_loop():
            tf.while_loop(lambda x: x < 2, lambda x: [(body(x), x + 1)[1]], [ONE])

        return calls.supports_single_threaded_executor(
            common.function(run_loop).get_concrete_function().graph
        )

    assert is_supported(compiled) and is_supported(
        lambda x: tf.fill([1, 256], x) @ tf.ones([256, 256])
    )
    assert not is_supported(lambda x: tf.fill([256, 256], x) @ tf.ones([256, 256]))
    assert not is_supported(lambda x: tf.random.uniform([]))
    assert not is_supported(lambda x: next(numbers))
    assert not is_supported(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))
    assert not is_supported(inner)


def test_variable_reader_returns_copies_of_current_values():
    variables = [tf.Variable([1.0, 2.0]), tf.Variable(3, dtype=tf.int64)]
    read = calls.VariableReader(
        [calls.VariableHandle(variable.handle, variable.dtype) for variable in variables]
    )
    read()[0][:] = 0
    before = read()
    variables[0].assign_add([1.0, 1.0])
    assert [x.tolist() for x in (*before, *read())] == [[1, 2], 3, [2, 3], 3]
    assert calls.VariableReader([])() == []
