"""TF-Agents' Keras layers. They subclass `tf.keras`: Keras 3, or Keras 2 if that is selected."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(
    __name__,
    {
        "BiasLayer": "bias_layer",
        "DynamicUnroll": "dynamic_unroll_layer",
        "InnerReshape": "inner_reshape",
        "RNNWrapper": "rnn_wrapper",
        "SquashedOuterWrapper": "squashed_outer_wrapper",
    },
)
