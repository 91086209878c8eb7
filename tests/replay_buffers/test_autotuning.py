from tests.replay_buffers.helpers import create_filled_buffer


def test_derived_datasets_have_no_autotuning():
    buffer = create_filled_buffer("py", 1, 3, 3)
    for dataset in (
        buffer.as_dataset(2),
        buffer.as_dataset(2**15),
        buffer.as_dataset(single_deterministic_pass=True),
        buffer.as_minibatches(2),
    ):
        assert dataset.batch(2).prefetch(3).options().autotune.enabled is False
