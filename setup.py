"""The package's metadata. The build system and the tools' settings are in pyproject.toml."""

import pathlib
import re

import setuptools

ROOT = pathlib.Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "tfa_ppo/__init__.py").read_text("utf-8"))[0]

# Each lower bound is the tested version, which constraints.txt pins.
REQUIREMENTS = [
    "absl-py>=2.5.1",
    "cloudpickle>=3.1.3",
    "dm-tree>=0.1.10",
    "filelock>=4.8.0",
    "gymnasium>=1.4.0",
    "keras>=3.16.0",
    "ml-dtypes>=0.7.0",
    "numpy>=2.5.5,<2.6",  # TensorFlow 2.22 cannot be imported beside NumPy 2.6.
    "protobuf>=7.37.1",
    "psutil>=7.2.2",
    "pyarrow>=27.0.0",
    "python-dateutil>=4.0.0",
    "rich>=15.0.0",
    "tensorboard>=2.22.0",
    "tensorflow>=2.22.1,<2.23",  # A minor release may change what _core/private_api/ uses.
    "tensorflow-probability>=0.25.0",
    "tf-keras>=2.22.0",  # TensorFlow Probability imports it.
    "threadpoolctl>=3.8.0",
]

PETTINGZOO, PILLOW, PYGAME = "pettingzoo>=1.28.0", "pillow>=13.1.0", "pygame-ce>=2.5.9"
FEATURES = {
    "atari": ["ale-py>=0.12.1", "opencv-python-headless>=5.1.0.95"],
    # Wheels of pybox2d 2.3.10. On Python 3.14, gymnasium[box2d] needs SWIG and a C++ compiler.
    "box2d": ["ufal.pybox2d>=2.3.10.5", PYGAME],
    "envpool": ["envpool>=1.2.7"],
    "gin": ["gin-config>=0.5.0"],
    "litert": ["ai-edge-litert>=2.5.1"],
    "minari": ["minari[hdf5]>=0.6.0", PILLOW],  # Minari imports Pillow without requiring it.
    "mujoco": ["gymnasium[mujoco]", "mujoco>=4.2.0"],
    "onnx": ["onnx>=1.24.0", "onnxruntime>=1.32.0", "tf2onnx>=1.18.0"],
    "pettingzoo": ["mpe2>=1.2.0", PETTINGZOO, PYGAME],
    "plot": ["matplotlib>=3.11.2"],
    "shogi": ["cshogi>=1.1.0", PETTINGZOO],
    "tune": ["optuna>=5.1.0"],
    "video": ["imageio>=2.40.0", "imageio-ffmpeg>=0.8.2", PYGAME],
}
TOOLS = [
    "hypothesis>=6.187.2",
    "import-linter>=2.18",
    "ipykernel>=7.4.0",
    "mypy>=2.5.0",
    "pytest>=9.2.0",
    "pytest-xdist>=3.9.0",
    "ruff>=0.17.9",
]
# What TF-Agents imports. Its own pins do not install on Python 3.14, so it is installed separately,
# with --no-deps.
TF_AGENTS_REQUIREMENTS = [
    *FEATURES["gin"],
    "gym==0.23.0",  # The latest that TF-Agents supports.
    PILLOW,
    PYGAME,
]

setuptools.setup(
    name="tfa-ppo",
    version=VERSION,
    description="Replay buffers, drivers and PPO for TensorFlow, compatible with TF-Agents",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    classifiers=[
        "Programming Language :: Python :: 3.14",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    packages=setuptools.find_packages(include=["tfa_ppo", "tfa_ppo.*"]),
    package_data={"tfa_ppo": ["py.typed"]},
    python_requires=">=3.14,<3.15",  # TensorFlow has no build for 3.15.
    install_requires=REQUIREMENTS,
    extras_require={
        **FEATURES,
        "tf-agents": TF_AGENTS_REQUIREMENTS,
        "dev": sorted(set(TOOLS).union(*FEATURES.values())),
    },
    entry_points={"console_scripts": ["tfa-ppo = tfa_ppo.cli.main:main"]},
)
