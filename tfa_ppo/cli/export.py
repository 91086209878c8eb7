"""Write a trained policy as a SavedModel, LiteRT or ONNX model, and check it in that runtime."""

import functools

from absl import flags as absl_flags

from tfa_ppo._core import messages
from tfa_ppo.cli import flags, options
from tfa_ppo.training import export
from tfa_ppo.training.commands import scores
from tfa_ppo.training.config import setting_types, stored_text

USAGE = "tfa-ppo export --root_dir=RUN [--format=saved_model,litert,onnx] [--checkpoint=best]"
POSITIONAL = "root_dir"
_SETTINGS = (*stored_text.POLICY_REFERENCES, *scores.ENTITY_LIMITS)


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    options.define_run_flags(flag_values)
    define = functools.partial(flags.define, flag_values)
    define(
        "format",
        ("saved_model",),
        setting_types.sequence(setting_types.choice(*export.FORMATS)),
        f"Any of {', '.join(export.FORMATS)}, comma-separated.",
    )
    define(
        "output_dir",
        None,
        setting_types.path,
        "Receives a subdirectory per format. Default: export/ in the run directory.",
    )
    define(
        "versioned",
        False,
        setting_types.boolean,
        "Add a subdirectory named by the step, as TensorFlow Serving expects.",
    )
    flags.define_flags(flag_values, names=_SETTINGS)


def run(flag_values: absl_flags.FlagValues) -> None:
    """Exports and verifies the run in each `--format`, and prints a summary of each model."""
    names = [name for name in _SETTINGS if flag_values[name].present]
    settings = {name: flag_values[name].value for name in names}
    trained_run = options.load_run(flag_values, **settings)  # First, to import TensorFlow silently.
    exports = export.export_run(
        trained_run,
        formats=flag_values.format,
        directory=flag_values.output_dir,
        versioned=flag_values.versioned,
    )
    for path, manifest in exports:
        check, signature = manifest["check"], manifest["signatures"]["serving_default"]
        lines = (
            f"{path}: {manifest['format']} of step {manifest['step']:,}",
            f"  {', '.join(signature['inputs'])} -> {', '.join(signature['outputs'])}",
            *(
                f"  {name} holds at most {field['max_entities']} entities"
                for name, field in manifest.get("entity_fields", {}).items()
            ),
            f"  agrees with the live policy on {check['observations']} random observations",
        )
        print("\n".join(map(messages.escape_line, lines)))
