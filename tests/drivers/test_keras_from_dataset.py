from drivers import keras_from_dataset


def test_keras_model_learns_dynamics_from_dataset():
    assert keras_from_dataset.main(steps=800, updates=300) < 0.02
