"""The base class of layers that wrap another layer."""

from typing import Any, Self

import tensorflow as tf


class Wrapper(tf.keras.layers.Layer):
    """Serializes the wrapped layer under `_wrapped_argument_name`, a constructor parameter."""

    _wrapped_argument_name: str

    def __init__(self, inner: tf.keras.layers.Layer, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.inner = inner

    def build(self, input_shape: object) -> None:
        self.built = True  # The inner layer builds itself on its first call.

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            self._wrapped_argument_name: tf.keras.layers.serialize(self.inner),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        inner = tf.keras.layers.deserialize(config[cls._wrapped_argument_name], custom_objects)
        return cls(**{**config, cls._wrapped_argument_name: inner})
