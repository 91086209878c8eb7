"""Cleans up after an export of release 1.0.0 or 1.1.0 that was killed."""

import contextlib
import re
import shutil
from pathlib import Path


def recover_previous_output(target: Path) -> None:
    """Removes the staging directories beside `target`, after restoring `target` if it is missing.

    Those releases moved the previous output to the subdirectory `old` before they replaced it.
    """
    name_pattern = re.compile(rf"\.{re.escape(target.name)}\.(partial-\w{{8}}|\d+\.partial)")
    for staging in target.parent.glob(".*partial*"):
        with contextlib.suppress(OSError):
            if name_pattern.fullmatch(staging.name) and staging.is_dir(follow_symlinks=False):
                if (staging / "old").is_dir() and not target.exists():
                    (staging / "old").rename(target)
                shutil.rmtree(staging)
