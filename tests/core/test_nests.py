"""Compares `map_leaves` with `tree.map_structure`."""

import collections

import numpy as np
import pytest
import tree

from tfa_ppo._core import nests

Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "nest",
    [
        np.float32(1),
        (),
        Pair({"b": np.ones(2), "a": (1, 2.0)}, [np.int32(3), Pair((), 4)]),
        collections.OrderedDict(z=1, a={"c": 2}),
    ],
)
def test_map_leaves_keeps_classes_and_order(nest):
    assert repr(nests.map_leaves(np.negative, nest)) == repr(tree.map_structure(np.negative, nest))
