"""The options that define a run's task or policy but have no flag. Its metadata stores them.

A new run has the defaults, and a stored run keeps the values that it began with.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """How a run's environments are built.

    Attributes:
        keep_factory_time_limit: Whether a time limit that the factory or `env_kwargs` sets applies
            in addition to `max_episode_steps`, instead of being replaced by it.
        allow_running_statistics: Whether a wrapper with running statistics, such as
            `NormalizeObservation`, causes a warning instead of an error.
        keep_nested_max_cycles: Whether `max_episode_steps` leaves `max_cycles` unchanged in the
            objects that a multi-agent environment holds.
        round_float64_observations: Whether float64 observations become float32 in the
            environment, before normalization.
    """

    keep_factory_time_limit: bool = False
    allow_running_statistics: bool = False
    keep_nested_max_cycles: bool = False
    round_float64_observations: bool = False


@dataclasses.dataclass(frozen=True)
class EncodingOptions:
    """How observations become the networks' inputs. Stored weights depend on every field.

    Attributes:
        standardize: The fields that `normalize_observations` applies to: "numeric" for all but
            bits, categories and pixels, or "float_vectors" for only floats that are not images.
        ordinal_features: Whether a category with many values is also encoded as a number.
        variance_epsilon: What is added to the variance of an observation. With None, neither
            observations nor rewards have a floor under their variance.
    """

    standardize: Literal["numeric", "float_vectors"] = "numeric"
    ordinal_features: bool = True
    variance_epsilon: float | None = None


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The value of `PPOConfig._options`.

    Attributes:
        task: How the environments are built.
        encoding: How observations are encoded.
        group_encodings: By group name, the encodings that replace `encoding`.
    """

    task: TaskOptions = TaskOptions()
    encoding: EncodingOptions = EncodingOptions()
    group_encodings: dict[str, EncodingOptions] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, options: Mapping[str, Any]) -> Self:
        """Inverts `to_json`. Omitted fields have their defaults.

        Raises:
            ValueError: `options` has an unknown field or the wrong structure.
        """
        try:
            fields: dict[str, Any] = {
                "task": TaskOptions(**options.get("task", {})),
                "encoding": EncodingOptions(**options.get("encoding", {})),
                "group_encodings": {
                    group: EncodingOptions(**encoding)
                    for group, encoding in options.get("group_encodings", {}).items()
                },
            }
            return cls(**{**options, **fields})
        except (TypeError, AttributeError) as error:
            raise ValueError(f"invalid options={options!r} ({error})") from None

    def to_json(self) -> dict[str, object]:
        """Returns the fields as nested dicts."""
        return dataclasses.asdict(self)

    def select_group(self, group: str) -> Self:
        """Returns the options whose `encoding` is that of `group`."""
        return type(self)(self.task, self.group_encodings.get(group, self.encoding))
