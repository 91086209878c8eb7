"""The settings of one environment adapter."""

from typing import NamedTuple


class EntityOptions(NamedTuple):
    """The settings of these names, which size the padded form of a `Sequence` or `Graph`."""

    entity_fields: tuple[str, ...] = ()
    entity_actions: tuple[str, ...] = ()
    max_entities: int | None = None
    max_edges: int | None = None


class AdapterOptions(NamedTuple):
    """The settings, other than the seed, that an `EnvFactory` passes to an adapter.

    Attributes:
        keep_float64: Whether float64 observations keep their dtype, instead of becoming float32.
        planned_seed: In evaluation, the seed that the plan will give the first episode. The
            initial reset uses it, so that this episode is run and not discarded.
        expected_limit: The `max_episode_steps` before which no episode should be truncated.
        extend_nested_limits: Whether nested `max_cycles` attributes are raised to `expected_limit`.
        entities: The entity settings.
    """

    keep_float64: bool = True
    planned_seed: int | None = None
    expected_limit: int | None = None
    extend_nested_limits: bool = True
    entities: EntityOptions = EntityOptions()


DEFAULT_OPTIONS = AdapterOptions()
