"""Finds code that breaks on current versions of TensorFlow, Keras, NumPy and Gymnasium."""

import ast
import importlib.util
import re
from collections.abc import Iterator

from tfa_ppo._codemod import api_checks
from tfa_ppo._codemod.program import Finding, Program
from tfa_ppo._codemod.scopes import Scopes
from tfa_ppo._env_runtime import registries

_KERAS_2_HINT = "or set TF_USE_LEGACY_KERAS=1 to keep Keras 2."
_TF1_HINT = "TF1 graph mode and sessions are out of scope. Run eagerly, or in tf.function."
_TF1_NAMES = (
    "InteractiveSession",
    "Session",
    "disable_eager_execution",
    "disable_v2_behavior",
    "placeholder",
)
# Paths that Keras 3 keeps only to raise an error, with the fix.
_REMOVED_IN_KERAS_3 = {
    "keras.optimizers.legacy": "Use keras.optimizers",
    "tensorflow.compat.v1.layers": "Use keras.layers",
}
# The end of a Keras path, and a keyword that Keras 3 rejects or ignores there, with the fix.
_KERAS_2_KEYWORDS = {
    (r"optimizers\.\w+", "lr"): "Write learning_rate=",
    (r"optimizers\.\w+", "decay"): "Use a schedule as the learning rate",
    (r"layers\.\w+", "batch_input_shape"): "Start with keras.Input(batch_shape=...)",
    (r"layers\.(LSTM|GRU|SimpleRNN|RNN)", "time_major"): "Transpose the input",
}
# Members of a Keras 2 optimizer that Keras 3 lacks, with the fix.
_KERAS_2_MEMBERS = {
    "lr": "Write learning_rate",
    "minimize": "Use tf.GradientTape and apply_gradients",
    "get_weights": "Use its variables",
}
# Modules that came with TF-Agents, or that it was built on, with how to install them.
_INSTALL_HINTS = {
    "gin": "pip install gin-config.",
    "gym": "pip install gym==0.23.0, which TF-Agents pinned, or port to gymnasium.",
    "pygame": "pip install pygame-ce.",
}
# The atomic groups keep the search linear in the length of a line.
_INSTALL_COMMAND = re.compile(
    r"^(?>.*?\b(?:pip3?|conda|poetry|uv) )(?>.*?\b(?:install|add) )"
    r".*?\b(tf[-_]agents|dm[-_]reverb)\b",
    re.IGNORECASE | re.MULTILINE,
)
_PATH_IN_TEXT = re.compile(r"(?:^|@|\b(?:import|from|-m) )(tf_agents(?:[./]\w+){2,})", re.MULTILINE)
_ENVIRONMENT_ID = re.compile(r"\w+-v\d+")


def collect_findings(program: Program, scopes: Scopes) -> Iterator[Finding]:
    """Yields a warning for each use of a dependency in `program` that is known to break."""
    nodes = list(ast.walk(program.tree))
    strings = [n for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    keeps_keras_2 = any("TF_USE_LEGACY_KERAS" in str(text.value) for text in strings)
    warnings = [(node, _check_path(path)) for node, path in api_checks.find_uses(program, scopes)]
    warnings += [(node, _check_keras_use(node, scopes)) for node in nodes]
    warnings += [(text, _check_string(str(text.value))) for text in strings]
    for node, text in warnings:
        if text and not (keeps_keras_2 and text.endswith(_KERAS_2_HINT)):
            yield program.create_warning(node, text)


def _normalize_keras_path(path: str) -> str:
    """Returns `path` with a TensorFlow alias of Keras replaced by `keras`."""
    path = re.sub(r"^tensorflow\.(compat\.v2\.)?optimizers\b", "keras.optimizers", path)
    return re.sub(r"^tensorflow\.(compat\.v[12]\.)?keras\b", "keras", path)


def _check_path(path: str) -> str | None:
    """Returns a warning if the dotted `path` is unavailable in the installed packages."""
    root = path.partition(".")[0]
    if path in _INSTALL_HINTS and not importlib.util.find_spec(path):
        return f"{path} is not installed. {_INSTALL_HINTS[path]}"
    if (
        f"{path}.".startswith("gin.tf.")
        and api_checks.resolve_path("tensorflow.estimator").missing_path
    ):
        return (
            "gin.tf needs tf.estimator, which TensorFlow has dropped. Remove it, and call "
            "gin.external_configurable on each TensorFlow class that your bindings name."
        )
    if root == "tensorflow_addons":
        return "TensorFlow Addons ended with TensorFlow 2.14. Use Keras's own layer or optimizer."
    if root == "numpy" and (missing_path := api_checks.resolve_path(path).missing_path):
        return (
            f"{missing_path} is not in the installed NumPy. Use its NumPy 2 name, or Python's type."
        )
    if root not in ("tensorflow", "keras"):
        return None
    if path.removeprefix("tensorflow.").removeprefix("compat.v1.") in _TF1_NAMES:
        return f"{path}: {_TF1_HINT}"
    for removed_path, hint in _REMOVED_IN_KERAS_3.items():
        if f"{_normalize_keras_path(path)}.".startswith(f"{removed_path}."):
            return f"{removed_path} fails on Keras 3. {hint}, {_KERAS_2_HINT}"
    missing_path = api_checks.resolve_path(path).missing_path
    if missing_path and _normalize_keras_path(missing_path).startswith("keras."):
        return (
            f"{missing_path} is not in the installed Keras. Use its Keras 3 form, {_KERAS_2_HINT}"
        )
    if missing_path:
        v1_path = missing_path.replace("tensorflow.", "tensorflow.compat.v1.", 1)
        hint = (
            "Use its TensorFlow 2 form."
            if api_checks.resolve_path(v1_path).missing_path
            else f"Use {v1_path}."
        )
        return f"{missing_path} is not in the installed TensorFlow. {hint}"
    return None


def _check_keras_use(node: ast.AST, scopes: Scopes) -> str | None:
    """Returns a warning if `node` uses an argument or member that only Keras 2 has."""
    if isinstance(node, ast.Call) and node.keywords:
        path = _normalize_keras_path(scopes.resolve_name(node.func) or "")
        for (callee, keyword), hint in _KERAS_2_KEYWORDS.items():
            is_passed = any(argument.arg == keyword for argument in node.keywords)
            if is_passed and re.fullmatch(rf"keras\.{callee}", path):
                return f"Keras 3's {path} takes no {keyword}. {hint}, {_KERAS_2_HINT}"
        if any(
            argument.arg == "name" and _is_invalid_keras_name(path, argument.value)
            for argument in node.keywords
        ):
            return f"Keras 3's {path} rejects this name. Use one without a slash, {_KERAS_2_HINT}"
    if isinstance(node, ast.Attribute) and node.attr in _KERAS_2_MEMBERS:
        owner = _normalize_keras_path(scopes.resolve_name(node.value) or "")
        if re.fullmatch(r"keras\.optimizers\.\w+\(\)", owner):
            hint = _KERAS_2_MEMBERS[node.attr]
            return f"Keras 3's optimizers have no {node.attr}. {hint}, {_KERAS_2_HINT}"
    return None


def _is_invalid_keras_name(callee: str, name: ast.expr) -> bool:
    """Returns whether Keras 3 rejects `name` as the `name` argument of the class `callee`."""
    if callee.startswith("keras.optimizers.schedules."):
        return isinstance(name, ast.Constant) and name.value is None
    strings = (node.value for node in ast.walk(name) if isinstance(node, ast.Constant))
    return callee.startswith("keras.layers.") and any("/" in str(text) for text in strings)


def _check_string(text: str) -> str | None:
    """Returns a warning if `text` has an obsolete install command, path or environment ID."""
    if command := _INSTALL_COMMAND.search(text):
        return (
            f"this installs {command[1]}, which is no longer needed and pins old packages. "
            "Install tfa-ppo instead."
        )
    if path := _PATH_IN_TEXT.search(text):
        return f"{path[1]} is in a string, which is unchanged. Rename it if imported."
    if _ENVIRONMENT_ID.fullmatch(text) and registries.is_retired(text):
        newest = registries.find_replacement_id(text)
        return f"Gymnasium has retired {text}. Use {newest}; its scores may differ."
    return None
