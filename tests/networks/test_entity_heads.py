"""Tests the pointer heads of the default actor, and the heads that are conditioned on them."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo._core import entities, entity_masks
from tfa_ppo.distributions import masks, ops
from tfa_ppo.networks import actor_critic
from tfa_ppo.networks._default.field_encoding import Encoding
from tfa_ppo.specs.array_spec import BoundedArraySpec

OPTION_COUNT = 2


def create_choice_spec(count, minimum=0):
    return BoundedArraySpec((), np.int64, minimum, minimum + count - 1)


def build_actor(observation_spec, action_spec, entity_actions):
    """Returns an actor with large random weights, which are the same for any number of rows."""
    layout = entities.resolve_layout(observation_spec, action_spec, (), entity_actions)
    encoding = Encoding(entity_layout=layout, entity_size=6)
    actor, _ = actor_critic.build(
        observation_spec, action_spec, hidden_sizes=(8,), _encoding=encoding
    )
    rng = np.random.default_rng(0)
    actor.set_weights([rng.normal(0, 0.5, weight.shape) for weight in actor.get_weights()])
    return actor


def build_transfer_actor(row_count):
    action_spec = {
        "amount": BoundedArraySpec((2, 1), np.float32, 0, 5),
        "from": create_choice_spec(OPTION_COUNT + row_count),
        "speed": BoundedArraySpec((2,), np.int64, 0, [1, 2]),
        "to": create_choice_spec(row_count, minimum=1),
    }
    observation_spec = BoundedArraySpec((row_count, 2), np.float32, -9, 9)
    return build_actor(observation_spec, action_spec, ["to:observation", "from:observation"])


def test_joint_distribution_is_permutation_equivariant_and_padding_invariant():
    rng = np.random.default_rng(0)
    rows, results = rng.normal(size=(3, 2)), []
    choices = np.array([*itertools.product(range(OPTION_COUNT + 3), range(3))])
    for row_count, indices in [(3, np.arange(3)), (7, np.array([5, 0, 3]))]:
        observation = np.zeros((len(choices), row_count, 2), np.float32)
        observation[:, indices] = rows
        heads, _ = build_transfer_actor(row_count)(observation)
        actions = {
            "amount": np.ones((len(choices), 2, 1), np.float32),
            "from": np.append(np.arange(OPTION_COUNT), OPTION_COUNT + indices)[choices[:, 0]],
            "speed": np.tile([1, 2], (len(choices), 1)),
            "to": 1 + indices[choices[:, 1]],
        }
        given = ops.condition(heads, actions)
        pair_log_probs = sum(ops.log_prob(given[key], actions[key], 1) for key in ("from", "to"))
        assert np.exp(pair_log_probs).sum() == pytest.approx(1, abs=1e-5)  # None is on padding.
        assert len(np.unique(given["amount"].loc[:, 0].numpy())) == len(choices)
        assert len(np.unique(given["from"].logits[:, 0].numpy().round(5))) == 3
        results.append([ops.log_prob(heads, actions, 1), ops.entropy(heads, 1)])
    np.testing.assert_allclose(*results, 1e-4)


@pytest.mark.parametrize(
    ("choice_count", "expected"), [(2, [True, False]), (5, [True, False, True, False, False])]
)
def test_sequence_choice_is_legal_if_its_row_exists_and_is_present(choice_count, expected):
    spec = BoundedArraySpec((3, 2), np.float32, -9, 9, f"jobs{entities.SEQUENCE_SUFFIX}")
    action_spec, names = create_choice_spec(choice_count), ["action:observation"]
    observation = np.float32([[[1, 2], [0, 0], [1, 0]], np.zeros((3, 2))])
    head, _ = build_actor(spec, action_spec, names)(observation)
    assert (head.probs_parameter()[0] > 0).numpy().tolist() == expected
    assert np.isfinite(ops.entropy(head, 1)).all()

    layout = entities.resolve_layout(spec, action_spec, (), names)
    array_splitter = entity_masks.mask_absent_entities(None, layout, spec, action_spec)
    tensor_splitter = entity_masks.mask_absent_entities(
        None, layout, spec, action_spec, masks.TENSORFLOW
    )
    for (mask,) in (array_splitter(observation)[1], tensor_splitter(tf.constant(observation))[1]):
        assert np.asarray(mask).tolist() == [expected, [True] * choice_count]
