"""Generates docs/api.md from the `__all__` lists: `python -m tests.release.api_reference`."""

import enum
import importlib
import inspect
import json
import pathlib
import re
from collections.abc import Iterator
from types import ModuleType

from absl import flags

import tfa_ppo
from tfa_ppo.training import config
from tfa_ppo.typing import types

PAGE_PATH = pathlib.Path(__file__).parents[2] / "docs" / "api.md"
API_DIRECTORY = pathlib.Path(__file__).with_name("api")

_COMMANDS = (
    "check",
    "collect",
    "compare",
    "evaluate",
    "export",
    "migrate",
    "plot",
    "train",
    "tune",
)
_INTRODUCTION = """\
# API reference

These names and the [flags](flags.md) are public, and keep working in later releases. Everything
else is internal. `help(name)` shows a whole docstring.

`python -m tests.release.api_reference` writes this page from the modules' `__all__` lists.
"""
# Public attributes that are not properties.
_ATTRIBUTES = {
    "Controls": ("resumed", "stop_reason"),
    "Dynamics": ("gymnasium_id", "max_episode_steps"),
    "Export": ("path", "manifest"),
    "Finding": ("severity", "message"),
    "MultiAgentMemory": ("groups",),
    "MultiAgentTrainer": ("agents", "config", "groups"),
    "PPOAgent": ("always_pad",),
    "Run": ("changes", "config", "metrics", "step", "stop_reason"),
    "StepType": ("FIRST", "MID", "LAST"),
}
# The library returns instances of these classes; their constructors are internal.
_RESULT_CLASSES = (
    "Comparison",
    "Controls",
    "Export",
    "Finding",
    "Random",
    "Run",
    "TrajectoryWriter",
    "Tuning",
    "Writer",
)
# Members that have no leading underscore because other packages of the library call them.
_INTERNAL_MEMBERS = {
    "can_collect_in_workers",
    "create_state",
    "describe",
    "pop_info_scalars",
    "random_stream",
    "run_in_workers",
    "check_priority",
}


def import_public_modules() -> Iterator[ModuleType]:
    """Yields each module that assigns `__all__`, or that is a package with shortcuts."""
    root = pathlib.Path(tfa_ppo.__file__).parent
    names = [
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in root.rglob("*.py")
        if re.search(
            r"^__all__ = |lazy\.exports\(\s*__name__,", path.read_text("utf-8"), re.MULTILINE
        )
    ]
    return map(importlib.import_module, sorted(names))


def get_members(cls: type) -> dict[str, object]:
    """Returns the public methods and properties that the library defines, inherited or not."""
    return {
        name: member
        for name in dir(cls)
        if not name.startswith("_") and name not in _INTERNAL_MEMBERS
        if _is_library_object(member := inspect.getattr_static(cls, name))
    }


def get_attributes(cls: type) -> list[str]:
    """Returns the names in `_ATTRIBUTES` that the source of `cls` declares or assigns."""
    return [
        name
        for name in _ATTRIBUTES.get(cls.__name__, ())
        if re.search(rf"(^    |self\.){name}\b[^(\n]*[:=]", inspect.getsource(cls), re.MULTILINE)
    ]


def get_parameters(value: object) -> list[str] | None:
    """Returns the signature's items without annotations, or None if `value` is not to be called."""
    value = getattr(value, "__func__", value)
    if not callable(value) or getattr(value, "__name__", "") in _RESULT_CLASSES:
        return None
    if inspect.isclass(value) and issubclass(value, Exception):
        return ["*args"]
    if isinstance(value, enum.EnumType):
        return ["*values"]
    if value is tfa_ppo.PPOConfig:
        return ["**settings"]
    if inspect.isclass(value) and _is_library_object(value.__init__):  # `__new__` would hide it.
        value = value.__init__
    items: list[str] = []
    for name, parameter in inspect.signature(value).parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and not any(x[0] == "*" for x in items):
            items.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        has_default = parameter.default is not parameter.empty
        default = f"={_format_default(parameter.default)}" if has_default else ""
        if name not in ("self", "cls") and not name.startswith("_"):
            items.append(f"{stars}{name}{default}")
    return items


def _format_default(value: object) -> str:
    """Returns a text for the default `value` that contains no memory address."""
    if isinstance(value, str | int | float | tuple | list | dict | None):
        return re.sub(r"<function (\w+) at \w+>", r"\1", repr(value))
    return getattr(value, "__name__", None) or getattr(value, "name", type(value).__name__)


def generate_page() -> str:
    """Returns the text of docs/api.md."""
    exports = {
        module: {
            name: value
            for name in module.__all__
            if callable(value := getattr(module, name)) or not inspect.ismodule(value)
        }
        for module in import_public_modules()
    }
    # An object is described once: in `tfa_ppo`, else in its own module, else where it is first.
    sections: dict[int, ModuleType] = {}
    for module, values in exports.items():
        for value in filter(_is_library_object, values.values()):
            is_own = value.__module__ == module.__name__ and sections.get(id(value)) is not tfa_ppo
            if module is not types and (is_own or id(value) not in sections):
                sections[id(value)] = module
    lines = [_INTRODUCTION]
    for module, values in exports.items():
        entries, aliases = [], []
        for name, value in values.items():
            if sections.get(id(value)) is not module or not _is_named(value, name):
                aliases.append(name)
                continue
            entries.append(f"- {_format_entry(name, value)}")
            if inspect.isclass(value):
                base = next((cls for cls in value.__mro__[1:] if id(cls) in sections), None)
                entries[-1] += f" Extends `{base.__name__}`." if base else ""
                entries += _format_members(value, base)
        entries += [f"- Constants and aliases: {_format_names(aliases)}."] if aliases else []
        lines += [f"## {module.__name__}", "", *entries, ""] if entries else []
    return "\n".join(lines)


def get_flags() -> dict[str, dict]:
    """Returns the default of each flag by command, and the choices of each setting."""
    defaults = {}
    for command in _COMMANDS:
        values = flags.FlagValues()
        importlib.import_module(f"tfa_ppo.cli.{command}").define_flags(values)
        defaults[command] = {name: _format_default(values[name].default) for name in values}
    choices = {
        name: options
        for name, setting in config.SETTINGS.items()
        if (options := getattr(setting["convert"], "keywords", {}).get("options"))
    }
    return {"defaults": defaults, "choices": choices}


def store_release_api() -> None:
    """Writes the names and flags of this version to `API_DIRECTORY`, for later versions' tests."""
    contents = {"md": generate_page(), "json": json.dumps(get_flags(), indent=1) + "\n"}
    for suffix, text in contents.items():
        (API_DIRECTORY / f"{tfa_ppo.__version__}.{suffix}").write_text(text, "utf-8")


def _is_named(value: object, name: str) -> bool:
    return getattr(value, "__name__", "").rpartition(".")[2] == name


def _is_library_object(value: object) -> bool:
    value = getattr(value, "fget", None) or value
    return str(getattr(value, "__module__", "")).startswith("tfa_ppo")


def _format_members(cls: type, base: type | None) -> list[str]:
    """Returns the lines for the members of `cls` that are new, or differ from those of `base`."""
    inherited = get_members(base) if base else {}
    lines, attributes = [], []
    for name, member in get_members(cls).items():
        if name in inherited and get_parameters(member) == get_parameters(inherited[name]):
            continue
        if get_parameters(member) is None and not member.__doc__:
            attributes.append(name)
        else:
            lines.append(f"  - {_format_entry(name, member)}")
    attributes += [name for name in get_attributes(cls) if name not in get_members(cls)]
    return lines + ([f"  - Attributes: {_format_names(attributes)}."] if attributes else [])


def _format_entry(name: str, value: object) -> str:
    """Returns the signature and the first paragraph of the docstring."""
    parameters = get_parameters(value)
    signature = name if parameters is None else f"{name}({', '.join(parameters)})"
    summary = inspect.cleandoc(getattr(value, "__func__", value).__doc__ or "").split("\n\n")[0]
    is_generated = summary.startswith(f"{name}(")
    return f"`{signature}`" + (
        "" if is_generated or not summary else f": {' '.join(summary.split())}"
    )


def _format_names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), "utf-8")
