"""Makes any file importable as `_tfa_ppo_files.HEX`, where HEX encodes its absolute path.

A spawned process can thus unpickle the classes of a file whose own name is not importable.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

__path__: list[str] = []


class _FileFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Returns the spec of the file whose hex-encoded path ends `name`, or else None."""
        package, _, encoded_path = name.partition(".")
        if package != __name__:
            return None
        try:
            file = os.fsdecode(bytes.fromhex(encoded_path))
        except ValueError:
            return None
        return importlib.util.spec_from_file_location(name, file)


sys.meta_path.append(_FileFinder())
