"""Reads the first elements of a dataset that is recreated for each `PPOLearner.run`."""

from collections.abc import Callable

import tensorflow as tf

from tfa_ppo._core.nests import Nest
from tfa_ppo.errors import UserError


class DatasetReader:
    """Reads a dataset in passes that share one iterator, which costs more to create than an update.

    Args:
      dataset_fn: Returns the dataset. It is traced once.
      element_count: The number of elements per pass.
      dataset_name: The prefix of the learner's `*_dataset_fn` argument, for error messages.
    """

    def __init__(
        self, dataset_fn: Callable[[], tf.data.Dataset], element_count: int, dataset_name: str
    ) -> None:
        @tf.autograph.experimental.do_not_convert
        def create_pass(_: tf.Tensor) -> tf.data.Dataset:
            """Returns the elements, each in an `Optional`, followed by an empty `Optional`."""
            dataset = dataset_fn().take(element_count)
            to_optional = tf.autograph.experimental.do_not_convert(
                lambda _, element: tf.experimental.Optional.from_value(element)
            )
            end_marker = tf.experimental.Optional.empty(dataset.element_spec)
            # Enumerated, so that `map` does not unpack a tuple into its function's arguments.
            return (
                dataset.enumerate()
                .map(to_optional)
                .concatenate(tf.data.Dataset.from_tensors(end_marker))
            )

        options = tf.data.Options()  # Prefetching would read rows before they are collected.
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        options.autotune.enabled = False
        self._passes = tf.data.Dataset.counter().flat_map(create_pass).with_options(options)
        self._iterator: tf.data.Iterator | None = None
        self._element_count, self._dataset_name = element_count, dataset_name

    def read_pass(self) -> list[Nest]:
        """Returns the elements of one pass. After an error, the next call starts a new pass."""
        iterator, self._iterator = self._iterator or iter(self._passes), None
        elements = []
        while (element := next(iterator)).has_value():
            elements.append(element.get_value())
        self._iterator = iterator
        if len(elements) < self._element_count:
            raise UserError(
                f"The dataset of {self._dataset_name}_dataset_fn ended after {len(elements)} of "
                f"num_samples={self._element_count} elements; collect more before each run, or "
                "lower num_samples."
            )
        return elements
