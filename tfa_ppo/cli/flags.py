"""absl flags for `PPOConfig`, and the parsing of a command line into a `FlagValues`."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from absl import flags

from tfa_ppo._core import messages
from tfa_ppo.errors import UserError
from tfa_ppo.training import config
from tfa_ppo.training.config import flagfile, setting_types

# What Stable-Baselines3, CleanRL and TF-Agents' examples call our flags; used in suggestions.
_ALIASES = {
    "lr": "learning_rate",
    "env_id": "env",
    "env_name": "env",
    "total_timesteps": "total_steps",
    "num_environment_steps": "total_steps",
    "n_envs": "num_envs",
    "num_parallel_environments": "num_envs",
    "n_steps": "rollout_steps",
    "num_steps": "rollout_steps",
    "update_epochs": "epochs",
    "clip_range": "epsilon_clip",
    "clip_coef": "epsilon_clip",
    "vf_coef": "value_coef",
    "discount_factor": "gamma",
    "logdir": "root_dir",
}


class _Parser(flags.ArgumentParser):
    def __init__(self, convert: setting_types.Converter) -> None:
        self._convert = convert

    def parse(self, argument: object) -> Any:
        return self._convert(argument)


class _Serializer(flags.ArgumentSerializer):
    def serialize(self, value: object) -> str:
        return setting_types.to_text(value)


def define(
    flag_values: flags.FlagValues,
    name: str,
    default: object,
    convert: setting_types.Converter,
    help: str,
) -> None:
    """Defines a flag in `flag_values`.

    Args:
        flag_values: The registry to define it in.
        name: The flag's name.
        default: Its default value.
        convert: One of the converters in `setting_types`, which parses its text.
        help: Its help text.
    """
    boolean = convert is setting_types.boolean
    flag = flags.Flag(_Parser(convert), _Serializer(), name, default, help, boolean=boolean)
    flags.DEFINE_flag(flag, flag_values, module_name="tfa_ppo")


def define_repeated(flag_values: flags.FlagValues, name: str, help: str) -> None:
    """Defines a flag whose value is the list of the strings that it was given."""
    flags.DEFINE_multi_string(name, [], help, flag_values=flag_values)
    flag_values[name].help = help  # Without the suffix that absl appends.


def define_flags(
    flag_values: flags.FlagValues = flags.FLAGS, *, names: Iterable[str] | None = None
) -> None:
    """Defines a flag for each field of `PPOConfig`, or for `names` only, in your own binary.

    Read them with `PPOConfig.from_flags()`. A flag that is already defined, such as your own
    `root_dir`, is left as it is and supplies that field.
    """
    for name in config.SETTINGS if names is None else names:
        if name not in flag_values:
            setting = config.SETTINGS[name]
            convert = setting["convert"]
            if convert is not setting_types.boolean:
                convert = functools.partial(config.parse, name)
            define(flag_values, name, setting["default"], convert, setting["help"])


def parse(flag_values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Assigns the flags in `arguments` in order, and returns the positional arguments.

    This replaces absl's parser, to accept more flagfile syntax and to report a bad line's location.
    """
    positional: list[str] = []
    for entry in _iterate_entries(flag_values, list(arguments), positional):
        assign(flag_values, entry)
    flag_values.mark_as_parsed()
    return positional


def assign(flag_values: flags.FlagValues, entry: flagfile.Entry) -> None:
    """Parses `entry` into `flag_values`, or raises a `UserError` for a bad name or value."""
    name, value, location = entry
    negated = name.removeprefix("no").removeprefix("_")
    if name not in flag_values and negated in flag_values and flag_values[negated].boolean:
        if value is not None:
            raise UserError(
                f"{location}--{name} takes no value; write --{negated}={value} or drop it."
            )
        name, value = negated, "false"
    if name not in flag_values:
        alias_target = _ALIASES.get(name)
        hint = messages.format_suggestion(alias_target or name, [*flag_values, "flagfile"], "--")
        raise UserError(f"{location}Unknown flag --{name}.{hint or ' --help lists the flags.'}")
    flag = flag_values[name]
    if value is None and not flag.boolean:
        raise UserError(f"{location}--{name} needs a value: --{name}=VALUE.")
    try:
        flag.parse("true" if value is None else value)
    except flags.IllegalFlagValueError as error:
        reason = str(error.__context__ or error).rstrip(".")
        raise UserError(f"{location}Bad value {value!r} for --{name}: {reason}.") from None


def _iterate_entries(
    flag_values: flags.FlagValues, arguments: list[str], positional: list[str]
) -> Iterator[flagfile.Entry]:
    """Yields the flags in `arguments`, with flagfiles expanded; the rest go to `positional`."""
    while arguments:
        argument = arguments.pop(0)
        if argument == "--":
            positional += arguments
            return
        match = re.fullmatch(r"--?([A-Za-z][\w-]*)(?:=(.*))?", argument, re.DOTALL)
        if not match:
            positional.append(argument)
            continue
        name, value = match[1].replace("-", "_"), match[2]
        if value is None and arguments and _takes_value(flag_values, name, arguments[0]):
            value = arguments.pop(0)
        if name != "flagfile":
            yield flagfile.Entry(name, value)
        elif value:
            yield from flagfile.read(value)
        else:
            raise UserError("--flagfile needs a path: --flagfile=FILE.")


def _takes_value(flag_values: flags.FlagValues, name: str, next_argument: str) -> bool:
    """Returns whether `next_argument` is the value of a bare `--name`."""
    if name in flag_values and flag_values[name].boolean:
        return next_argument.lower() in ("true", "false")
    return (name in flag_values or name == "flagfile") and not next_argument.startswith("--")
