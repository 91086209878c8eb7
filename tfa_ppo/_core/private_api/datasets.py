"""The private members of tf.data, and the modules in which a thread blocks on TensorFlow."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops, map_op
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_dataset_ops

from tfa_ppo._core.nests import Layout, Nest, ValueNest

# The module of a thread's innermost Python frame while it waits for a dataset element, and while it
# waits for a graph execution.
DATASET_WAIT_MODULE = "tensorflow.python.ops.gen_dataset_ops"
GRAPH_WAIT_MODULE = "tensorflow.python.eager.execute"
# The module of the thread that writes TF1 summaries.
SUMMARY_WRITER_MODULE = "tensorflow.python.summary.writer.event_file_writer"


class DatasetSubclass(tf.data.Dataset):
    """A subclassable `tf.data.Dataset` that wraps the pipeline `dataset`."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._pipeline = dataset
        super().__init__(tf.data.experimental.to_variant(dataset))

    @property
    def element_spec(self) -> Nest:
        return self._pipeline.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._pipeline]


class DenseDataset(DatasetSubclass):
    """Wraps a pipeline, so that eager iteration over dense tensors has less Python overhead."""

    def __iter__(self) -> tf.data.Iterator:
        is_dense = all(
            isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(self.element_spec)
        )
        if is_dense and context.executing_eagerly():
            return _DenseIterator(self)
        return super().__iter__()


class _DenseIterator(iterator_ops.OwnedIterator):
    """Packs each element with a `Layout`. TensorFlow's packing takes longer than a small sample."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        super().__init__(dataset)
        self._layout = Layout(self.element_spec)
        self._dtype_enums = [spec.dtype.as_datatype_enum for spec in self._layout.leaves]
        self._shapes = [
            None if spec.shape.rank is None else spec.shape.as_list()
            for spec in self._layout.leaves
        ]

    def _next_internal(self) -> ValueNest:
        if not context.executing_eagerly() or context.is_async():
            return super()._next_internal()
        return self._layout.pack(
            gen_dataset_ops.iterator_get_next(
                self._iterator_resource, self._dtype_enums, self._shapes
            )
        )


def map_inline(dataset: tf.data.Dataset, function: Callable[..., object]) -> tf.data.Dataset:
    """Returns `dataset.map(function)`, executed on the thread that requests the element.

    `Dataset.map` uses the small inter-op thread pool that all graphs share, so a function that
    blocks there can starve the code that it waits for.
    """
    return map_op._MapDataset(dataset, function, use_inter_op_parallelism=False)
