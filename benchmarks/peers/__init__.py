"""Installs each peer library of the benchmarks in its own virtual environment."""

import os
import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parents[2]
REQUIREMENTS = {
    "sb3": [
        "torch==2.13.0",
        "stable-baselines3==2.9.2",
        "sb3-contrib",
        "sbx-rl",
        "jax==0.10.2",
        "gymnasium[mujoco]==1.4.0",
        "ale-py",
        "opencv-python-headless",
    ],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2"],
    "tf_agents": [f"--constraint={ROOT / 'constraints.txt'}", f"--editable={ROOT}[tf-agents]"],
    "cpprb": ["cpprb==11.0.0"],
    "flashbax": ["flashbax==0.1.3", "jax==0.10.2"],
}
# Installed afterwards with --no-deps, because their pins do not install on this Python.
NO_DEPS_REQUIREMENTS = {"tf_agents": ["tf-agents==0.19.0"]}
# Peers that do not build on this Python, each with the latest one that it has a wheel for.
BASE_PYTHONS = {"cpprb": "python3.12"}
DEFAULT_DIRECTORY = ROOT / ".venv-peers"


def ensure_interpreter(peer: str, directory: pathlib.Path = DEFAULT_DIRECTORY) -> str:
    """Returns the Python of `peer`'s virtual environment in `directory`.

    The environment is created if it is missing, or has another Python or other requirements.
    """
    venv_directory = directory / peer
    executable = str(venv_directory / ("Scripts" if os.name == "nt" else "bin") / "python")
    installs = [REQUIREMENTS[peer]]
    if peer in NO_DEPS_REQUIREMENTS:
        installs.append(["--no-deps", *NO_DEPS_REQUIREMENTS[peer]])
    base_python = BASE_PYTHONS.get(peer, sys.executable)
    stamp, expected = venv_directory / "installed", repr((base_python, sys.version, installs))
    if not stamp.exists() or stamp.read_text("utf-8") != expected:
        print(f"Installing {peer} in {venv_directory}", file=sys.stderr)
        subprocess.run([base_python, "-m", "venv", "--clear", venv_directory], check=True)
        for arguments in installs:
            command = [executable, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
            subprocess.run(command, check=True)
        stamp.write_text(expected, "utf-8")
    return executable
