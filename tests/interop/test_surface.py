"""Compares the names and parameters of every module that both packages have.

`tfa_ppo._tf_agents_compat.out_of_scope` lists each intentional omission with its reason.
"""

import ast
import functools
import importlib
import inspect
import pathlib
import sys
import types
from annotationlib import Format

import gin
import pytest
import tf_agents

import tfa_ppo
from tfa_ppo._tf_agents_compat import gin_bindings, out_of_scope

REFERENCE_ROOT, ACTUAL_ROOT = (pathlib.Path(p.__file__).parent for p in (tf_agents, tfa_ppo))
REFERENCE_FILES = {
    ".".join(path.relative_to(REFERENCE_ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(REFERENCE_ROOT.rglob("*.py"))
    if not path.stem.endswith("_test") and path != REFERENCE_ROOT / "__init__.py"
}
IN_SCOPE = [module for module in REFERENCE_FILES if not out_of_scope.get_absence_reason(module)]

# Leaked by TF-Agents' loops and optional imports, and the `int` that the NumPy patch adds.
INCIDENTAL_NAMES = {"mujoco_py", "tf_agents_gauge", "EagerTensor", "tfd", "tfb", "int"}
# TF1 summaries, Keras 2's layer protocol, and a normalizer's internals.
EXCLUDED_MEMBERS = {
    *("summary_op", "summary_placeholder", "map_dtype", "trainable", "get_config", "from_config"),
    *("compute_output_shape", "compute_output_signature"),
}


def import_reference_module(module):
    """Imports `tf_agents.<module>`, with an empty stub for each missing optional dependency."""
    missing_modules = [
        name for name in ("ale_py", "cv2", "pybullet_envs") if not importlib.util.find_spec(name)
    ]
    with pytest.MonkeyPatch.context() as patch:
        for name in missing_modules:
            patch.setitem(sys.modules, name, types.ModuleType(name))
        return importlib.import_module(f"tf_agents.{module}")


def get_relative_name(module):
    return module.__name__.partition(".")[2]


def get_public_names(module):
    """Returns the public names of `module`, except those imported from outside TF-Agents."""
    source = ast.parse(REFERENCE_FILES[get_relative_name(module)].read_text())
    third_party_names = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(source)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if not (getattr(node, "module", None) or alias.name).startswith("tf_agents")
    }
    return (
        {name for name in vars(module) if not name.startswith("_")}
        - third_party_names
        - INCIDENTAL_NAMES
    )


def find_argument_differences(name, reference, actual):
    """Yields each difference that makes a valid call of `reference` fail or differ on `actual`."""
    # Evaluating an annotation can raise: in TF-Agents' `GymWrapper`, `gym` resolves to a property.
    get_signature = functools.partial(inspect.signature, annotation_format=Format.STRING)
    reference, actual = (
        [p for p in get_signature(f).parameters.values() if p.name != "self"]
        for f in (reference, actual)
    )
    for index, expected in enumerate(reference):
        if expected.kind in (expected.VAR_POSITIONAL, expected.VAR_KEYWORD):
            continue
        param = actual[index] if index < len(actual) else None
        if param is None or (param.name, param.kind) != (expected.name, expected.kind):
            yield f"{name}: argument {index} is {expected.name}, not {param and param.name}"
        elif name.endswith(".cdf"):  # TF-Agents names its op "log_cdf".
            continue
        elif expected.name == "reward_norm_clipping" and name.endswith("Agent.__init__"):
            if param.default != 0:  # TF-Agents' bound of 10 can change the optimal policy.
                yield f"{name}: {expected.name} defaults to {param.default!r}, not 0"
        elif isinstance(expected.default, int | float | str | tuple | None):
            if normalize_default(param.default) != normalize_default(expected.default):
                yield (
                    f"{name}: {expected.name} defaults to {expected.default!r}, "
                    f"not {param.default!r}"
                )
        elif expected.default is not expected.empty and param.default is param.empty:
            yield f"{name}: {expected.name} has no default"


def normalize_default(default):
    """Replaces classes in `default` by their names, because each package defines its own."""
    is_tuple = isinstance(default, tuple)
    return (
        tuple(map(normalize_default, default))
        if is_tuple
        else getattr(default, "__name__", default)
    )


def has_member(cls, name):
    """Returns whether `cls` has the attribute `name`, or sets it on its instances."""
    inits = [vars(base).get("__init__") for base in cls.__mro__]
    codes = [inspect.unwrap(init).__code__ for init in inits if inspect.isfunction(init)]
    declared = hasattr(cls, name) or name in inspect.get_annotations(cls)
    return declared or any(name in code.co_names for code in codes)


def find_class_differences(name, reference, actual):
    if (
        hasattr(reference, "_fields")
        and reference._fields != actual._fields[: len(reference._fields)]
    ):
        yield f"{name} has other fields"
    reference_bases = [cls for cls in reference.__mro__ if cls.__module__.startswith("tf_agents")]
    members = {
        member for cls in reference_bases for member in vars(cls) if not member.startswith("_")
    }
    for member in sorted(members - EXCLUDED_MEMBERS | {"__init__"}):
        if not has_member(actual, member):
            yield f"{name} has no {member}"
        elif inspect.isfunction(getattr(reference, member)) and member != "call":
            pair = getattr(reference, member), getattr(actual, member)
            yield from find_argument_differences(f"{name}.{member}", *pair)


def find_differences(name, reference, actual):
    if inspect.ismodule(reference):
        if (
            not inspect.ismodule(actual)
            or actual.__name__ != f"tfa_ppo.{get_relative_name(reference)}"
        ):
            yield f"{name} is {actual!r}, not {get_relative_name(reference)}"
    elif isinstance(reference, int | float | str):
        if reference != actual:
            yield f"{name} is {actual!r}, not {reference!r}"
    elif str(getattr(reference, "__module__", "")).startswith("tf_agents") and callable(reference):
        is_class = inspect.isclass(reference) and inspect.isclass(actual)
        yield from (find_class_differences if is_class else find_argument_differences)(
            name, reference, actual
        )


@pytest.mark.parametrize("module", IN_SCOPE)
def test_names_arguments_defaults_and_submodules_match_reference(module):
    reference, actual = (
        import_reference_module(module),
        importlib.import_module(f"tfa_ppo.{module}"),
    )
    differences = []
    for name in sorted(get_public_names(reference)):
        value = getattr(reference, name)
        path = get_relative_name(value) if inspect.ismodule(value) else f"{module}.{name}"
        if out_of_scope.get_absence_reason(path):
            continue
        # Skips a test module that has been imported.
        if inspect.ismodule(value) and path not in REFERENCE_FILES:
            continue
        if hasattr(actual, name):
            differences += find_differences(name, value, getattr(actual, name))
        else:
            differences.append(f"{name} is missing")
    assert differences == []


def test_gin_registrations_match_reference():
    for module in IN_SCOPE:
        import_reference_module(module)
        importlib.import_module(f"tfa_ppo.{module}")
    registered = dict(gin.config._REGISTRY.items())
    reference = {
        selector.replace("tf_agents", "tfa_ppo", 1): entry.denylist
        for selector, entry in registered.items()
        if selector.startswith("tf_agents.") and not entry.wrapped.__name__.startswith("_")
        if not out_of_scope.get_absence_reason(entry.wrapped.__module__.removeprefix("tf_agents."))
    }
    actual = {s: entry.denylist for s, entry in registered.items() if s.startswith("tfa_ppo.")}
    assert actual == reference
    assert len(actual) == sum(len(names.split()) for names in gin_bindings.CONFIGURABLE.values())


def test_comparison_detects_changed_default_and_reordered_argument():
    assert len(list(find_argument_differences("f", lambda a, b=1: 0, lambda a, b=2: 0))) == 1
    assert len(list(find_argument_differences("f", lambda a, b: 0, lambda b, a: 0))) == 2
