"""Small networks for board games. On a CPU they are much faster than the default convolutions."""

import keras


def _create_head(widths: list[int], output_size: int, scale: float) -> list[keras.Layer]:
    output_layer = keras.layers.Dense(
        output_size, kernel_initializer=keras.initializers.VarianceScaling(scale)
    )
    return [*(keras.layers.Dense(width, "relu") for width in widths), output_layer]


def _create_dense_network(
    state_size: int, widths: list[int], output_size: int, scale: float
) -> keras.Sequential:
    return keras.Sequential([keras.Input([state_size]), *_create_head(widths, output_size, scale)])


def _create_window_network(output_size: int, scale: float) -> keras.Sequential:
    convolution = keras.layers.Conv2D(64, 4, activation="relu")
    return keras.Sequential(
        [convolution, keras.layers.Flatten(), *_create_head([64], output_size, scale)]
    )


def actor(state_size: int, action_size: int) -> keras.Sequential:
    return _create_dense_network(state_size, [128, 64], action_size, 1e-4)


def critic(state_size: int) -> keras.Sequential:
    return _create_dense_network(state_size, [128, 64], 1, 1.0)


def window_actor(action_size: int) -> keras.Sequential:
    """Returns an actor that convolves 4 x 4 windows; every line of four fits in one."""
    return _create_window_network(action_size, 1e-4)


def window_critic() -> keras.Sequential:
    return _create_window_network(1, 1.0)


def narrow_actor(state_size: int, action_size: int) -> keras.Sequential:
    """Returns an actor for thousands of actions, where the output layer dominates the cost."""
    return _create_dense_network(state_size, [32, 16], action_size, 1e-4)


def narrow_critic(state_size: int) -> keras.Sequential:
    return _create_dense_network(state_size, [32], 1, 1.0)
