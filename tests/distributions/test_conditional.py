"""Tests conditional heads and masks against a NumPy model that enumerates every joint action."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo._core import action_masks
from tfa_ppo._env_runtime import step_info
from tfa_ppo.distributions import _categorical, masks, ops
from tfa_ppo.distributions._conditional import Conditional
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.specs.tensor_spec import from_spec
from tfa_ppo.training.evaluation.scripted_policies import find_invalid_action

SEED = tf.constant([1, 2])
# The sampling order of the discrete heads is not their order in the nest.
COUNTS, MINIMUMS = {"z": 3, "b": 4, "m": 2}, {"z": 1, "b": 0, "m": -1}
ARRAY_SPEC = {
    name: BoundedArraySpec((), np.int64, MINIMUMS[name], MINIMUMS[name] + count - 1)
    for name, count in COUNTS.items()
} | {"a": BoundedArraySpec((2,), np.float32, -1, 1)}
SPEC = from_spec(ARRAY_SPEC)
NETWORK_PARENTS = {"z": "", "b": "z", "m": "zb", "a": "zb"}
# Whether the network conditions its heads, the mask's parent, and its children.
CASES = [
    (True, "z", ""),
    (True, "z", "bm"),
    (True, "b", "zm"),
    (True, "m", "zb"),
    (True, "m", "z"),
    (False, "m", "zb"),
    (False, "b", "z"),
]


def sample_mask(rng, parent, children):
    """Returns a mask that allows a joint action, and has an allowed choice with an empty row."""
    mask = {
        name: rng.random((COUNTS[parent], count) if name in children else count) < 0.7
        for name, count in COUNTS.items()
    }
    for name in COUNTS:
        mask[name][..., -1] = True
    mask[parent][0] = True
    if children and COUNTS[parent] > 2:
        mask[children[0]][0] = False
    return mask


class NumpyPolicy:
    """A random policy, whose heads each sample among the values with a legal completion."""

    def __init__(self, rng, mask, is_conditioned, mask_parent):
        self.mask = mask
        self.parents = NETWORK_PARENTS if is_conditioned else dict.fromkeys(SPEC, "")
        self.outputs = {
            name: rng.normal(size=[*map(COUNTS.get, parents), COUNTS.get(name, 2)])
            for name, parents in self.parents.items()
        }
        self.scale = rng.uniform(0.5, 2, 2)
        self.order = sorted(COUNTS, key=lambda name: not is_conditioned and name != mask_parent)
        self.legal_choices = [
            choice
            for indices in itertools.product(*map(range, COUNTS.values()))
            for choice in [dict(zip(COUNTS, indices, strict=True))]
            if all(
                legal[choice[mask_parent], choice[name]] if legal.ndim == 2 else legal[choice[name]]
                for name, legal in mask.items()
            )
        ]

    def get_output(self, name, choice):
        return self.outputs[name][tuple(choice[parent] for parent in self.parents[name])]

    def compute_probability(self, choice):
        probability, candidates = 1, self.legal_choices
        for name in self.order:
            weights = np.exp(self.get_output(name, choice))
            probability *= (
                weights[choice[name]] / weights[list({c[name] for c in candidates})].sum()
            )
            candidates = [c for c in candidates if c[name] == choice[name]]
        return probability

    def compute_mode(self):
        candidates = self.legal_choices
        for name in self.order:
            best = max(candidates, key=lambda c: self.get_output(name, c)[c[name]])
            candidates = [c for c in candidates if c[name] == best[name]]
        return candidates[0]

    def create_distributions(self, outer_shape):
        def repeat(array):
            return tf.constant(np.broadcast_to(array, (*outer_shape, *array.shape)))

        heads = {}
        for name, spec in SPEC.items():
            output = repeat(np.float32(self.outputs[name]))
            head = (
                _categorical.create_for_spec(output, spec)
                if name in COUNTS
                else tfp.distributions.Normal(output, np.float32(self.scale))
            )
            parents = tuple(sorted(SPEC).index(parent) for parent in self.parents[name])
            heads[name] = Conditional(head, parents, tuple(spec.shape)) if parents else head
        mask = tf.nest.map_structure(repeat, self.mask)
        return masks.apply(heads, mask, SPEC, len(outer_shape))


def create_policies(is_conditioned, parent, children):
    rng = np.random.default_rng(np.random.randint(2**31))
    mask = sample_mask(rng, parent, children)
    return [NumpyPolicy(rng, mask, is_conditioned, parent) for _ in range(2)]


@pytest.mark.parametrize(("is_conditioned", "parent", "children"), CASES)
def test_log_probability_entropy_and_kl_match_enumeration(is_conditioned, parent, children):
    old, new = create_policies(is_conditioned, parent, children)
    choices = old.legal_choices
    p, q = (np.array([*map(policy.compute_probability, choices)]) for policy in (old, new))
    old_loc, new_loc = (np.array([x.get_output("a", c) for c in choices]) for x in (old, new))
    assert p.sum() == pytest.approx(1)
    amounts = np.random.normal(size=old_loc.shape).astype(np.float32)
    log_density = -0.5 * ((amounts - old_loc) / old.scale) ** 2 - np.log(
        old.scale * (2 * np.pi) ** 0.5
    )
    gaussian_entropy = np.log(old.scale * (2 * np.pi * np.e) ** 0.5).sum()
    gaussian_kl = (
        np.log(new.scale / old.scale)
        + (old.scale**2 + (old_loc - new_loc) ** 2) / (2 * new.scale**2)
        - 0.5
    ).sum(1)

    old_heads, new_heads = (x.create_distributions((1, len(choices))) for x in (old, new))
    actions = {name: np.array([[c[name] + MINIMUMS[name] for c in choices]]) for name in COUNTS}
    actions["a"] = amounts[None]
    for heads in (old_heads, ops.with_parameters(new_heads, ops.parameters(old_heads, 2))):
        log_probs = ops.log_prob(heads, actions, 2)[0]
        np.testing.assert_allclose(log_probs, np.log(p) + log_density.sum(1), 1e-5, 1e-5)
        np.testing.assert_allclose(ops.entropy(heads, 2), gaussian_entropy - p @ np.log(p), 1e-5)
        kl = ops.kl(heads, new_heads, 2)
        np.testing.assert_allclose(kl, p @ (np.log(p / q) + gaussian_kl), 1e-4)

    mode, expected = ops.mode(old_heads), old.compute_mode()
    assert {name: int(mode[name][0, 0]) - MINIMUMS[name] for name in COUNTS} == expected
    np.testing.assert_allclose(mode["a"][0, 0], old.get_output("a", expected), 1e-6)


@pytest.mark.parametrize(("is_conditioned", "parent", "children"), CASES[1::2])
def test_sample_frequencies_match_enumeration(is_conditioned, parent, children):
    policy, count = create_policies(is_conditioned, parent, children)[0], 10_000
    heads = policy.create_distributions((count,))
    correlated, _ = ops.sample_with_correlated_noise(
        heads, SEED, [tf.random.normal([count, 2])], tf.fill([count], 0.5)
    )
    for actions in (ops.sample(heads, SEED), correlated):
        noise = []
        for choice in policy.legal_choices:
            rows = np.all([actions[name] == choice[name] + MINIMUMS[name] for name in COUNTS], 0)
            assert rows.mean() == pytest.approx(policy.compute_probability(choice), abs=0.025)
            noise.extend(
                (actions["a"].numpy()[rows] - policy.get_output("a", choice)) / policy.scale
            )
        assert len(noise) == count
        np.testing.assert_allclose([np.mean(noise), np.std(noise)], [0, 1], atol=0.04)


def test_random_and_scripted_actions_follow_row_of_earlier_choice():
    policy, rng = create_policies(False, "b", "zm")[0], np.random.default_rng(0)
    samples = [step_info.sample_legal_action(ARRAY_SPEC, policy.mask, rng) for _ in range(500)]
    sampled = {tuple(int(x[name]) - MINIMUMS[name] for name in COUNTS) for x in samples}
    legal = {tuple(choice.values()) for choice in policy.legal_choices}
    assert sampled == legal

    mask = {name: leaf[None] for name, leaf in policy.mask.items()}
    for indices in itertools.product(*map(range, COUNTS.values())):
        action = {
            name: np.array([i + MINIMUMS[name]]) for name, i in zip(COUNTS, indices, strict=True)
        }
        action["a"] = np.zeros((1, 2))
        violation = find_invalid_action(action, ARRAY_SPEC, mask, np.ones(1, bool))
        assert (violation is None) == (indices in legal)


def test_choice_is_illegal_if_any_element_of_later_head_has_no_legal_value():
    spec = (BoundedArraySpec((), np.int32, 0, 1), BoundedArraySpec((2,), np.int32, 0, [1, 2]))
    rows = np.array([[1, 1, 0, 0, 0], [0, 1, 0, 0, 1]])
    mask = (np.array([[1, 1], [1, 0]]), np.stack([rows, rows]))
    assert masks.has_no_legal_action(mask, from_spec(spec), 1).numpy().tolist() == [False, True]
    heads = tuple(
        _categorical.create_for_spec(tf.zeros(shape), head)
        for shape, head in zip([(2, 2), (2, 2, 3)], from_spec(spec), strict=True)
    )
    heads = masks.apply(heads, mask, from_spec(spec), 1)
    assert np.isfinite(ops.entropy(heads, 1)).all()
    sampled = step_info.sample_legal_action(spec, (mask[0][0], rows), np.random.default_rng(0))
    for first, second in (sampled, [leaf[0].numpy() for leaf in ops.sample(heads, SEED)]):
        assert (first, second.tolist()) == (1, [1, 2])
    with pytest.raises(UserError, match="allows no action"):
        step_info.sample_legal_action(spec, (mask[0][1], rows), np.random.default_rng(0))


@pytest.mark.parametrize(
    ("counts", "shapes", "message"),
    [
        ((3, 4), [(3,), (4, 3)], r"shape \(4, 3\); it needs \(4,\), or \(3, 4\) to depend on"),
        ((3, 4), [(4, 3), (3, 4)], "whose own mask has one dimension"),
        ((3, 3, 4), [(3,), (3,), (3, 4)], r"shape \(3, 4\), so it could depend on"),
        ((2, 3, 4, 5), [(2,), (3,), (2, 4), (3, 5)], "must depend on the same action"),
        ((3, 4), [(15,)], "has 15 entries; it needs 7"),
    ],
)
def test_mask_shapes_without_one_parent_raise(counts, shapes, message):
    action_spec = [BoundedArraySpec((), np.int32, 0, count - 1) for count in counts]
    with pytest.raises(UserError, match=message):
        masks.check_mask_spec([ArraySpec(shape, bool) for shape in shapes], from_spec(action_spec))


def test_two_dimensional_mask_of_plain_size_is_not_conditional():
    action_spec = [BoundedArraySpec((), np.int32, 0, 2), BoundedArraySpec((3,), np.int32, 0, 1)]
    assert action_masks.find_dependency([(3,), (3, 2)], action_spec) is None
    assert action_masks.find_dependency([(3,), (3, 3, 2)], action_spec) == (0, (1,))


def test_conditional_head_without_its_parents_raises():
    heads = create_policies(*CASES[0])[0].create_distributions((1,))
    with pytest.raises(UserError, match=r"ops\.condition"):
        ops.mode(heads["a"])
    assert ops.describe(heads["a"])["mean"].shape == (1, 3, 4, 2)
