"""Point TF-Agents programs at this package, and report what they use that it lacks.

Takes .py, .ipynb and .gin files, or directories of them, and never runs them. Without --write it
only shows the changes. The exit status is 1 if a name is missing or a file could not be migrated.
"""

import collections
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from absl import flags as absl_flags

from tfa_ppo._codemod import files
from tfa_ppo._codemod.program import Finding
from tfa_ppo.cli import flags
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import setting_types
from tfa_ppo.training.runtime import process

USAGE = "tfa-ppo migrate PATH... [--write]"
POSITIONAL = "path"


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_multi_string(
        "path", [], "A file, or a directory to search. May be repeated.", flag_values=flag_values
    )
    write_help = "Replace the files, and keep each original as NAME.orig."
    flags.define(flag_values, "write", False, setting_types.boolean, write_help)


def run(flag_values: absl_flags.FlagValues) -> int:
    """Prints diffs, or with `--write` rewrites the files; returns 1 for errors or missing names."""
    if not flag_values.path:
        raise UserError(f"Pass at least one file or directory. Usage: {USAGE}")
    reports: list[tuple[Path, Finding]] = []
    paths = files.find_files(flag_values.path, lambda *report: reports.append(report))
    changed_count = 0
    with _remove_cwd_from_sys_path():
        process.load_tensorflow()
        from tfa_ppo._codemod import migration

        for path in paths:
            try:
                plan = migration.plan_migration(path)
                reports += [(path, finding) for finding in plan.findings]
                if plan.new == plan.old:
                    continue
                if flag_values.write:
                    backup_path = files.replace_file(path, plan.old, plan.new)
                    output = f"Rewrote {path}; the original is {backup_path}\n"
                else:
                    output = plan.format_diff()
            except OSError as error:
                reports.append((path, Finding(0, 0, "error", f"left unchanged: {error.strerror}.")))
                continue
            changed_count += 1
            print(output, end="")

    for path, finding in reports:
        print(finding.format_line(str(path)))
    counts = collections.Counter(finding.severity for _, finding in reports)
    print(
        f"{'Changed' if flag_values.write else '--write would change'} {changed_count} of "
        f"{len(paths)} files (missing: {counts['missing']}, errors: {counts['error']}, "
        f"warnings: {counts['warning']})."
    )
    return int(counts["missing"] + counts["error"] > 0)


@contextlib.contextmanager
def _remove_cwd_from_sys_path() -> Iterator[None]:
    """Prevents a user's `tree.py` or `gin.py` from shadowing that library under `python -m`."""
    original = sys.path[:]
    sys.path[:] = [entry for entry in original if os.path.abspath(entry) != os.getcwd()]
    try:
        yield
    finally:
        sys.path[:0] = [entry for entry in original if entry not in sys.path]
