import pytest
import tensorflow as tf

from tests.xla_variables import assert_no_int32_variables_in_xla, record_xla_calls


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_record_xla_calls_reports_captured_nested_and_argument_variables(dtype):
    counter, uncompiled_counter = tf.Variable(0, dtype=dtype), tf.Variable(0)
    increment = tf.function(lambda: counter.assign_add(1), autograph=False)
    compiled = tf.function(lambda: increment(), jit_compile=True, autograph=False)
    outer = tf.function(lambda: (compiled(), uncompiled_counter.assign_add(1)), autograph=False)
    with record_xla_calls() as calls:
        compiled()
        outer()
        tf.function(lambda variable: variable + 1, jit_compile=True, autograph=False)(counter)
    assert calls == [[dtype]] * 3


def test_assertion_fails_for_int32_variable_and_for_no_xla_program():
    counter = tf.Variable(0)
    with pytest.raises(AssertionError, match="1 int32"), assert_no_int32_variables_in_xla():
        tf.function(lambda: counter + 1, jit_compile=True, autograph=False)()
    with pytest.raises(AssertionError, match="no XLA"), assert_no_int32_variables_in_xla():
        counter.assign_add(1)
