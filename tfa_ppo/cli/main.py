"""The entry point: selects the subcommand, parses its flags and prints errors as one line."""

import importlib
import io
import os
import shutil
import signal
import site
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Sequence
from types import ModuleType

from absl import flags as absl_flags

import tfa_ppo
from tfa_ppo._core import messages
from tfa_ppo.cli import console, flags
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training import config
from tfa_ppo.training.config import flagfile, setting_types
from tfa_ppo.training.runtime import process

# Each is a module here with a docstring, USAGE, `define_flags(flag_values)`, `run(flag_values)`
# and, if it takes positional arguments, POSITIONAL: the flag that they set. None of them imports
# NumPy or TensorFlow before `run`, to keep `--help` fast.
_COMMANDS = (
    "train",
    "tune",
    "evaluate",
    "compare",
    "collect",
    "plot",
    "export",
    "check",
    "migrate",
)
_MAX_ERROR_LENGTH = 400
_HELP_FLAGS = ("--help", "-h", "-help", "--helpfull", "--helpshort")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `tfa-ppo` with `argv` (by default the process's) and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in (
        "strict",
        "surrogateescape",
    ):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may not be encodable.
    process.silence_tensorflow_import()
    try:
        with process.redirect_library_log(console.StderrHandler()):
            return _dispatch(list(sys.argv[1:] if argv is None else argv)) or 0
    except (UserError, TrainingError) as error:
        if os.environ.get("TFA_PPO_TRACEBACK"):
            raise
        print(f"error: {messages.format_error_message(error)}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except (MemoryError, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
            return 128 + signal.SIGTERM
        if os.environ.get("TFA_PPO_TRACEBACK"):
            raise
        print(f"error: {messages.escape_controls(_format_abnormal_exit(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. The flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("TFA_PPO_TRACEBACK") or _has_user_code_frame(error):
            raise
        reason = textwrap.shorten(messages.format_error_with_location(error), _MAX_ERROR_LENGTH)
        print(f"error: {reason} (TFA_PPO_TRACEBACK=1 shows the traceback)", file=sys.stderr)
        return 1


def _has_user_code_frame(error: Exception) -> bool:
    """Returns whether `error` has a frame in user code, which needs the traceback to debug."""
    library_directories = (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(tfa_ppo.__file__),
    )
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return any(os.path.isfile(file) and not file.startswith(library_directories) for file in files)


def _format_abnormal_exit(error: MemoryError | SystemExit) -> str:
    """Describes `error` and its location, so that `sys.exit()` is not mistaken for success."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    if isinstance(error, MemoryError):
        return (
            f"Out of memory ({location}); lower --num_envs, --rollout_steps or the network's size."
        )
    return (
        f"{location} called sys.exit({'' if error.code is None else repr(error.code)}). An "
        "environment must not end the program, nor parse the command line when it is imported."
    )


def _dispatch(arguments: list[str]) -> int | None:
    """Parses and runs the subcommand in `arguments`, or prints help; returns any exit status."""
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    if not arguments or arguments[0] in _HELP_FLAGS:
        print(_format_overview())
        return 0
    name, *command_arguments = arguments
    if name == "--version":
        print(f"tfa-ppo {tfa_ppo.__version__}")
        return 0
    if name not in _COMMANDS:
        hint = (
            messages.format_suggestion(name, _COMMANDS)
            or f" Start with one of: {', '.join(_COMMANDS)}."
        )
        raise UserError(f"Unknown command {name!r}.{hint}")
    command = _import_command(name)
    # Not absl's global FLAGS: a user's environment file may define the same names there.
    flag_values = absl_flags.FlagValues()
    command.define_flags(flag_values)
    if any(argument in _HELP_FLAGS for argument in command_arguments):
        print(_format_help(command, flag_values))
        return 0
    for argument in flags.parse(flag_values, command_arguments):
        positional_flag = getattr(command, "POSITIONAL", None)
        if positional_flag is None or (
            flag_values[positional_flag].present
            and not isinstance(flag_values[positional_flag].value, list)
        ):
            raise UserError(f"Unexpected argument {argument!r}. Usage: {command.USAGE}")
        flags.assign(flag_values, flagfile.Entry(positional_flag, argument))
    return command.run(flag_values)


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f"tfa_ppo.cli.{name}")


def _format_overview() -> str:
    commands = [
        f"  {name:<10}{str(_import_command(name).__doc__).splitlines()[0]}" for name in _COMMANDS
    ]
    return "\n".join(
        [
            "usage: tfa-ppo COMMAND [--flag=value ...]\n",
            *commands,
            "\n`tfa-ppo COMMAND --help` lists a command's flags. To begin:\n",
            "  tfa-ppo train --env=CartPole-v1 --root_dir=runs/cartpole",
        ]
    )


def _format_help(command: ModuleType, flag_values: absl_flags.FlagValues) -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), 110)
    lines = [f"usage: {command.USAGE}", "", str(command.__doc__).strip(), ""]

    def add_flag_help(flag: str, text: str) -> None:
        flag_column = f"  --{flag}".ljust(27) + " "
        lines.append(
            textwrap.fill(text, width, initial_indent=flag_column, subsequent_indent=" " * 28)
        )

    add_flag_help(
        "flagfile", "Read flags from a file, one per line. Later flags override earlier ones."
    )
    names = list(getattr(command, "SHOWN", flag_values))
    for name in names:
        flag, setting = flag_values[name], config.SETTINGS.get(name, {})
        if "section" in setting and set(names) >= set(config.SETTINGS):
            lines += ["", f"{setting['section']}:"]
        default = tuple(flag.default) if isinstance(flag.default, list) else flag.default
        default_text = "by the spaces" if setting.get("auto") else setting_types.to_text(default)
        suffix = "" if default_text in ("", "[]", "{}") else f" [{default_text}]"
        add_flag_help(f"[no]{name}" if flag.boolean else name, f"{flag.help}{suffix}")
    return "\n".join(lines)
