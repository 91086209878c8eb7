"""Each test names the private behavior of tf.data that `tfa_ppo.reverb` relies on."""

import sys
import threading

import tensorflow as tf

from tfa_ppo._core.private_api import datasets


def test_map_inline_runs_on_calling_thread_and_wait_modules_match():
    caller_thread_id, records = threading.get_ident(), []

    def record_thread():
        records.append((threading.get_ident(), sys._current_frames()[caller_thread_id]))
        return 0

    def get_wait_module(read):
        read()
        return records[-1][1].f_globals["__name__"]

    def record_in_graph(_=None):
        return tf.numpy_function(record_thread, [], tf.int64)

    dataset = datasets.map_inline(tf.data.Dataset.range(1), record_in_graph)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    next(iter(dataset.with_options(options)))
    assert records[-1][0] == caller_thread_id, "A blocked reader would occupy an inter-op thread."
    prefetched = dataset.prefetch(1)
    module_name = get_wait_module(iter(prefetched).get_next)
    assert module_name == datasets.DATASET_WAIT_MODULE, "A deadlocked read would hang."
    module_name = get_wait_module(tf.function(iter(prefetched).get_next))
    assert module_name == datasets.GRAPH_WAIT_MODULE, "A deadlocked read in a graph would hang."


def test_dataset_subclass_preserves_elements_and_options():
    options = tf.data.Options()
    options.deterministic = False
    dataset = datasets.DatasetSubclass(tf.data.Dataset.range(3).with_options(options)).batch(3)
    assert next(iter(dataset)).numpy().tolist() == [0, 1, 2]
    assert dataset.options().deterministic is False


def test_dense_dataset_iterates_as_its_pipeline(tmp_path):
    def create_element(index):
        unknown_rank = tf.numpy_function(lambda: 1.5, [], tf.float64)
        return {"z": tf.range(index), "a": ((), tf.as_string(index))}, unknown_rank

    pipeline = tf.data.Dataset.range(3).map(create_element)
    dataset = datasets.DenseDataset(pipeline)
    assert repr(list(dataset)) == repr(list(pipeline))
    iterator = iter(dataset)
    next(iterator)
    assert tf.function(lambda source: next(source))(iterator)[0]["a"][1] == "1"
    assert tf.function(lambda: next(iterator))()[0]["a"][1] == "2"
    assert tf.function(lambda: next(iter(dataset)))()[0]["a"][1] == "0"
    assert next(iterator, None) is None
    assert next(iter(datasets.DenseDataset(pipeline.map(lambda *_: (None, 1)))))[0] is None

    iterator = iter(datasets.DenseDataset(tf.data.Dataset.range(3)))
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    path = checkpoint.write(tmp_path / "iterator")
    next(iterator)
    checkpoint.read(path).assert_consumed()
    assert next(iterator) == 0
