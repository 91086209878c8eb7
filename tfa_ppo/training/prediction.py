"""`Run.predict`: from an environment's observation to the action that its `step` takes."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import action_masks, clipping, critic_fields, spec_checks
from tfa_ppo._core.critic_fields import CriticKeys
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._core.step_types import FIRST, MID
from tfa_ppo._env_runtime import step_info
from tfa_ppo._env_runtime.entity_padding import EntityPadder
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo._numpy_inference.protocols import find_rows_without_legal_action
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.distributions import ops
from tfa_ppo.environments._frame_stack import _LeafStacker
from tfa_ppo.errors import UserError
from tfa_ppo.multi_agent._actors import make_batched_function
from tfa_ppo.specs import array_spec
from tfa_ppo.training.components import resized_agents
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.trajectories.time_step import TimeStep


class State(NamedTuple):
    """What carries over from one step of an episode to the next. Every array is `[B, ...]`."""

    memory: Nest
    frames: list[np.ndarray]


class Predictor:
    """Runs the live weights of `agent`, with a random stream of its own.

    Args:
        agent: The trained agent.
        config: The run's settings.
        critic_keys: The keys of the observation that only the critic reads, if any.
    """

    def __init__(self, agent: PPOAgent, config: PPOConfig, critic_keys: CriticKeys) -> None:
        self._agent, self._config, self._critic_keys = agent, config, critic_keys
        self._policy = policy = agent.sampling_policy
        self._count, self._stream = config.frame_stack, RandomStream(config.seed, "predict")
        self._full_spec = array_spec.as_array_spec(policy.time_step_spec.observation)
        self._spec = critic_fields.remove_fields(self._full_spec, critic_keys)
        self._padder, self._resizer = EntityPadder(self._spec), resized_agents.create_resizer(agent)
        # The predictors for other numbers of entities, and the one for each tuple of leaf shapes.
        self._resized: dict[str, Predictor] = {}
        self._predictors_by_shapes: dict[tuple[tuple[int, ...], ...], Predictor] = {}
        self._layout, self._boundary = Layout(self._spec), SpecValidator(self._spec, bounds=True)
        self._clip = clipping.make_array_clipper(array_spec.as_array_spec(policy.action_spec))
        specs = policy.time_step_spec, policy.policy_state_spec
        self._act = {
            greedy: make_batched_function(functools.partial(self._choose, greedy), specs)
            for greedy in (False, True)
        }

    def predict(
        self,
        observation: ValueNest,
        state: State | None,
        greedy: bool,
        mask: ValueNest,
        first: Nest,
    ) -> tuple[Nest, State | None]:
        """Implements `Run.predict`: returns the action for `observation`, and the next state."""
        observation = critic_fields.remove_fields(
            self._nested(observation, mask), self._critic_keys
        )
        if padder := self._padder:
            is_batch = padder.is_batch(observation)
            observation = padder.pad_batch(observation) if is_batch else padder.pad(observation)
        leaves = spec_checks.flatten_like(self._spec, observation, "observation")
        predictor = self._select_predictor(leaves) if self._resizer else self
        return predictor._predict_leaves(leaves, state, greedy, first)

    def _select_predictor(self, leaves: list[Nest]) -> "Predictor":
        """Returns a predictor with the current weights, for the entity counts of `leaves`."""
        shapes = tuple(map(np.shape, leaves))
        if shapes not in self._predictors_by_shapes:
            specs = self._resizer.match_observation(
                dict(zip(self._layout.paths, shapes, strict=True))
            )
            key = repr(specs.to_json())
            if specs != self._resizer.specs and key not in self._resized:
                agent = resized_agents.resize_agent(self._agent, specs, self._critic_keys)
                self._resized[key] = Predictor(agent, self._config, self._critic_keys)
            self._predictors_by_shapes[shapes] = self._resized.get(key, self)
        predictor = self._predictors_by_shapes[shapes]
        if predictor is not self:
            for name, variable in predictor._variables.items():
                variable.assign(self._variables[name], read_value=False)
        return predictor

    @functools.cached_property
    def _variables(self) -> dict[str, tf.Variable]:
        return self._agent.collect_policy.named_variables()

    def _predict_leaves(
        self, leaves: list[Nest], state: State | None, greedy: bool, first: Nest
    ) -> tuple[ValueNest, State | None]:
        """Validates and frame-stacks observation `leaves`; returns the clipped action and state."""
        outer = self._outer_shape(leaves)
        size = outer[0] if outer else 1
        if np.shape(first) not in ((), outer):
            raise UserError(f"first has shape {np.shape(first)}; give one flag an observation.")
        if state is not None and not (
            isinstance(state, State) and all(len(x) == size for x in tree.flatten(state))
        ):
            raise UserError("state must be None, or what predict gave for as many observations.")
        starts = np.broadcast_to(np.logical_or(first, state is None), size)
        frames = self._stack(leaves, outer, state, starts) if self._count > 1 else []
        rows = (size,) if frames else outer
        observation = self._boundary.convert(self._layout.pack(frames or leaves), rows)
        if not rows:
            observation = tree.map_structure(lambda leaf: leaf[None], observation)
        memory = state.memory if state else self._policy.get_initial_state(size)
        outputs = self._act[bool(greedy)](self._time_step(observation, starts), memory)
        action, memory, blocked = tree.map_structure(np.asarray, outputs)
        if blocked.any():
            raise UserError("The action mask allows no action.")
        action = self._clip(action)
        if not outer:
            action = tree.map_structure(_single, action)
        return action, State(memory, frames) if frames or tree.flatten(memory) else None

    def _nested(self, observation: ValueNest, mask: Nest) -> ValueNest:
        """Returns `observation` nested as in training, with `mask` if the policy takes one."""
        keys = set(self._spec) if isinstance(self._spec, Mapping) else set()
        actor_fields = critic_fields.remove_fields(observation, self._critic_keys)
        is_whole = isinstance(actor_fields, Mapping) and set(actor_fields) == keys
        takes_mask = keys == {"observation", action_masks.KEY} and not is_whole
        if takes_mask and mask is None:
            raise UserError("This policy was trained with an action mask; pass action_mask=.")
        if mask is not None and not takes_mask:
            raise UserError("This policy takes no mask beside the observation; leave it out.")
        if takes_mask:
            if tree.is_nested(self._spec[action_masks.KEY]):  # A conditional mask is not flattened.
                return {"observation": observation, action_masks.KEY: mask}
            shape = self._spec[action_masks.KEY].shape
            is_batch = isinstance(mask, np.ndarray) and mask.ndim == 2
            is_resized = is_batch and self._resizer.layout.actions and (mask.size,) != shape
            is_batch = is_batch and (is_resized or mask.shape[1:] == shape)
            flat = mask if is_batch else step_info.flatten_mask(mask)
            return {"observation": observation, action_masks.KEY: flat}
        is_nested = self._critic_keys and keys == {"observation"} and not is_whole
        return {"observation": observation} if is_nested else observation

    def _outer_shape(self, leaves: list[Nest]) -> tuple[int, ...]:
        """`(B,)` for a batch of observations, and `()` for one or for any that do not fit."""
        fields = zip(self._layout.paths, self._layout.leaves, leaves, strict=True)
        spec, shape = next((s, np.shape(x)) for p, s, x in fields if not self._is_mask(p))

        def fits(inner: tuple[int, ...]) -> bool:
            frame = array_spec.ArraySpec(inner, spec.dtype)
            return (
                _LeafStacker(frame, self._count).spec if self._count > 1 else frame
            ).shape == spec.shape

        return shape[:1] if not fits(shape) and fits(shape[1:]) else ()

    def _is_mask(self, path: tuple[str | int, ...]) -> bool:
        """Whether `path` is that of an action mask in an observation that has other leaves too."""
        return action_masks.is_mask_path(path) and len(self._layout.paths) > 1

    def _stack(
        self, leaves: list[Nest], outer: tuple[int, ...], state: State | None, starts: np.ndarray
    ) -> list[np.ndarray]:
        """Joins each field to its earlier frames, as `FrameStack` does in training."""
        stacks = []
        for index, (path, spec) in enumerate(
            zip(self._layout.paths, self._layout.leaves, strict=True)
        ):
            name = spec_checks.format_field_name("observation", path)
            frame = array_spec.ArraySpec(np.shape(leaves[index])[len(outer) :], spec.dtype)
            frames = SpecValidator(frame, name).convert(leaves[index], outer)
            frames = frames if outer else frames[None]
            if self._is_mask(path):
                stacks.append(frames)
                continue
            field = _LeafStacker(frame, self._count)
            if field.spec.shape != spec.shape:
                raise UserError(
                    f"{name} has shape {frame.shape}; give one frame, of which predict stacks "
                    f"{self._count} to the shape {spec.shape}."
                )
            stack = field.repeat(frames)
            if state:
                stack[~starts] = field.push(state.frames[index], frames)[~starts]
            stacks.append(stack)
        return stacks

    def _time_step(self, observation: ValueNest, starts: np.ndarray) -> TimeStep:
        """Returns a batch of time steps, FIRST where `starts`, with zeros for critic-only fields.

        Raises a `UserError` if `observation` is not finite.
        """
        if not all(np.isfinite(x).all() for x in tree.flatten(observation) if x.dtype.kind == "f"):
            raise UserError("The observation holds NaN or infinity.")
        size = len(starts)
        create_zeros = functools.partial(
            tree.map_structure, lambda spec: np.zeros((size, *spec.shape), spec.dtype)
        )
        observation = critic_fields.fill_fields(
            observation, self._full_spec, self._critic_keys, create_zeros
        )
        step_type = np.where(starts, FIRST, MID).astype(np.int32)
        return TimeStep(
            step_type, np.zeros(size, np.float32), np.ones(size, np.float32), observation
        )

    def _choose(self, greedy: bool, time_step: TimeStep, memory: ValueNest) -> ValueNest:
        """Returns the greedy or sampled action, the next memory, and which rows allow no action."""
        heads, memory, _ = self._policy.distribution(time_step, memory)
        action = ops.mode(heads) if greedy else ops.sample(heads, self._stream.next())
        blocked = find_rows_without_legal_action(self._policy, time_step)
        return action, memory, tf.constant(False) if blocked is None else blocked


def _single(leaf: np.ndarray) -> np.ndarray | int:
    """Removes the batch dimension of size 1; a scalar integer becomes an int, as in training."""
    return int(leaf[0]) if leaf.ndim == 1 and leaf.dtype.kind in "iu" else leaf[0, ...]
