import gc

import pytest


@pytest.fixture(autouse=True)
def collect_garbage():
    """Collects each test's learners, and their iterators, when the test ends.

    Deleting a tf.data iterator can block for as long as the iterator has existed, up to a minute.
    """
    yield
    gc.collect()
