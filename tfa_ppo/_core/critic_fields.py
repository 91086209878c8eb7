"""Locates the observation fields that only the critic reads. Imports no TensorFlow."""

from collections.abc import Callable, Mapping, Sequence

from tfa_ppo._core import action_masks, entities, messages, spec_checks
from tfa_ppo._core.nests import Nest, Path, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError

# A `critic_observation_key`: one key of a dict observation, or a sequence of keys. In a sequence,
# the key of a nested dict is itself a sequence of keys.
type CriticKeys = str | Sequence[str | Sequence[str | int]] | None


def get_paths(keys: CriticKeys) -> tuple[Path, ...]:
    """Returns the path of each of `keys`."""
    if keys is None:
        return ()
    items = [keys] if isinstance(keys, str) else keys
    return tuple((key,) if isinstance(key, str) else tuple(key) for key in items)


def resolve_keys(observation_spec: SpecNest, names: Sequence[str], keys: CriticKeys) -> CriticKeys:
    """Returns the outermost paths among `keys` and the fields `names`, as a JSON value.

    Args:
        observation_spec: The observation specs, with any action mask and global state.
        names: The `critic_fields` setting. Nested keys are joined by `/`.
        keys: The keys that only the critic reads for another reason, such as the global state.

    Raises:
        UserError: If a name is not a key of a Dict observation, or the actor would read nothing.
    """
    if not names:
        return keys
    paths = list(get_paths(keys))
    candidates = {spec_checks.join_path(path): path for path in _list_keys(observation_spec, ())}
    if not candidates:
        raise UserError("critic_fields requires a Dict observation space; remove critic_fields.")
    # A mask in `info`, or a global state, nests the environment's keys under "observation".
    for name, path in list(candidates.items()):
        candidates.setdefault(name.removeprefix("observation/"), path)
    for name in names:
        if name not in candidates:
            raise UserError(
                f"critic_fields names {name!r}, which is not a key of the observation that the "
                f"networks read; choose from {', '.join(candidates)}."
                f"{messages.format_suggestion(name, candidates)}"
            )
        paths.append(candidates[name])
    outermost_paths = [
        path
        for path in dict.fromkeys(paths)
        if not any(path[:length] in paths for length in range(len(path)))
    ]
    if not _has_network_input(remove_fields(observation_spec, outermost_paths)):
        raise UserError(
            f"critic_fields={','.join(names)} leaves the actor no observation; remove a key."
        )
    return [list(path) for path in outermost_paths]


def reject_entity_actions(layout: entities.EntityLayout, keys: CriticKeys) -> None:
    """Raises `UserError` if an entity action of `layout` selects from a field under `keys`."""
    for action in layout.actions:
        if is_critic_path(action.field_path, keys):
            raise UserError(
                f"entity_actions selects from {spec_checks.join_path(action.field_path)!r}, which "
                "critic_fields hides from the actor; remove it from one of them."
            )


def get_network_keys(observation_spec: Nest, keys: CriticKeys) -> CriticKeys:
    """Returns `keys` relative to what the default mask splitter leaves of `observation_spec`."""
    if keys is None or set(observation_spec) != {"observation", action_masks.KEY}:
        return keys
    return [path[1:] for path in get_paths(keys)]


def is_critic_path(path: Path, keys: CriticKeys) -> bool:
    """Whether the leaf at `path` of an observation belongs to one of `keys`."""
    return any(path[: len(prefix)] == prefix for prefix in get_paths(keys))


def create_actor_spec(spec: Nest, keys: CriticKeys) -> SpecNest:
    """Returns `spec` without `keys`. Raises `UserError` if it lacks one of them."""
    for path in get_paths(keys):
        field = spec
        for key in path:
            if not isinstance(field, Mapping) or key not in field:
                raise UserError(
                    f"critic_observation_key {spec_checks.join_path(path)!r} is not a key of the "
                    "observation that the networks read; check critic_fields and mask_splitter."
                )
            field = field[key]
    return remove_fields(spec, keys)


def remove_fields(observation: ValueNest, keys: CriticKeys) -> Nest:
    """Returns a shallow copy of `observation` without those of `keys` that it has."""
    paths = get_paths(keys)
    if not paths or not isinstance(observation, Mapping):
        return observation
    return {
        key: remove_fields(field, [path[1:] for path in paths if path[0] == key])
        for key, field in observation.items()
        if (key,) not in paths
    }


def fill_fields(
    observation: Nest, spec: Nest, keys: CriticKeys, create_value: Callable[[Nest], Nest]
) -> ValueNest:
    """Returns `observation` with a placeholder for each of `keys`.

    Args:
        observation: A result of `remove_fields`.
        spec: The specs of the whole observation.
        keys: The keys that only the critic reads.
        create_value: Returns the placeholder for the specs of one key.
    """
    paths = get_paths(keys)
    if not paths:
        return observation
    return {
        key: create_value(field_spec)
        if (key,) in paths
        else fill_fields(
            observation[key], field_spec, [p[1:] for p in paths if p[0] == key], create_value
        )
        for key, field_spec in spec.items()
    }


def _list_keys(spec: Nest, path: Path) -> list[Path]:
    """Returns the path of each dict key under `spec`, except masks and the parts of a graph."""
    if not isinstance(spec, Mapping):
        return []
    if (getattr(spec.get("nodes"), "name", None) or "").endswith(entities.GRAPH_SUFFIX):
        return []
    return [
        key_path
        for key, field in spec.items()
        if key != action_masks.KEY
        for key_path in ((*path, key), *_list_keys(field, (*path, key)))
    ]


def _has_network_input(spec: SpecNest) -> bool:
    """Whether `spec` has any leaf other than an action mask."""
    if not isinstance(spec, Mapping):
        return True
    return any(key != action_masks.KEY and _has_network_input(field) for key, field in spec.items())
