"""Converts nests of specs to and from JSON values. Imports no TensorFlow."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec


def to_json(specs: Nest) -> dict[str, object]:
    """Returns a nest of array or tensor specs as a value that `json.dumps` takes.

    The file that holds the value carries the format's version.
    """
    if isinstance(specs, Mapping):
        # Pairs, because JSON would turn integer keys into strings.
        return {"dict": [[key, to_json(specs[key])] for key in sorted(specs)]}
    if hasattr(specs, "_fields"):
        fields = [[key, to_json(value)] for key, value in zip(specs._fields, specs, strict=True)]
        return {"namedtuple": specs.__class__.__name__, "fields": fields}
    if isinstance(specs, tuple | list):
        return {"tuple" if isinstance(specs, tuple) else "list": [to_json(s) for s in specs]}
    spec = array_spec.as_array_spec(specs)
    dtype = spec.dtype.name if spec_checks.is_numeric(spec.dtype) else spec.dtype.str
    leaf = {"shape": list(spec.shape), "dtype": dtype, "name": spec.name}
    if array_spec.is_bounded(spec):
        leaf |= {"minimum": spec.minimum.tolist(), "maximum": spec.maximum.tolist()}
    return leaf


def from_json(value: dict[str, object], known: Sequence[type] = ()) -> SpecNest:
    """Returns the nest of array specs that `to_json` described.

    A namedtuple gets the class in `known` that has its name and fields, or else a new one.
    """
    try:
        return _decode_nest(value, {(cls.__name__, cls._fields): cls for cls in known})  # type: ignore[attr-defined]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"the stored description of a spec is damaged: {error!r}") from None


def _decode_nest(value: dict[str, Any], classes: Mapping[tuple, type]) -> SpecNest:
    """Returns the specs in the JSON `value`. `classes` has namedtuples by name and fields."""
    if "dict" in value:
        return {key: _decode_nest(child, classes) for key, child in value["dict"]}
    if "namedtuple" in value:
        fields = {key: _decode_nest(child, classes) for key, child in value["fields"]}
        name = value["namedtuple"]
        return (classes.get((name, tuple(fields))) or collections.namedtuple(name, fields))(
            **fields
        )
    if "tuple" in value:
        return tuple(_decode_nest(child, classes) for child in value["tuple"])
    if "list" in value:
        return [_decode_nest(child, classes) for child in value["list"]]
    return (array_spec.BoundedArraySpec if "minimum" in value else array_spec.ArraySpec)(**value)
