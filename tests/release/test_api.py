"""The API reference is current, and what each release documented still works.

api/VERSION.md has that release's names in the format of docs/api.md, and api/VERSION.json its
flags. `tests.release.store` writes both.
"""

import importlib
import inspect
import json
import re

import pytest

from tests.release import api_reference
from tests.release.api_reference import API_DIRECTORY

# The intended changes, each of which has an upgrade step in the changelog.
REMOVED_MEMBERS = {"check_priority", "new_picker"}
REMOVED_CONSTRUCTORS = {"tfa_ppo.reverb.TrajectoryWriter", "tfa_ppo.reverb.Writer"}
REMOVED_FLAGS = {"encoding_version", "env_rules_version"}
_REWARD_CLIPPING = {"reward_norm_clipping=10.0": "reward_norm_clipping=0.0"}
CHANGED_PARAMETERS = {
    "PPOAgent": _REWARD_CLIPPING | {"training_mode=False": "training_mode=None"},
    "PPOClipAgent": _REWARD_CLIPPING,
}


def parse_entries(line):
    """Yields the name and parameters of each entry in a list item of an API page."""
    if re.match(r" *- (Constants and aliases|Attributes): ", line):
        yield from ((name, None) for name in re.findall(r"`(\w+)`", line))
    elif match := re.match(r" *- `(\w+)(?:\((.*?)\))?`", line):
        name, text = match.groups()
        yield name, None if text is None else re.findall(r"(?:[(\[{].*?[)\]}]|'.*?'|[^, ])+", text)


def is_compatible(current, released):
    """Whether every valid call with the `released` parameters means the same with `current`."""

    def get_positional(parameters):
        stars = [index for index, item in enumerate(parameters) if item.startswith("*")]
        return parameters[: min(stars, default=len(parameters))]

    return (
        get_positional(current)[: len(get_positional(released))] == get_positional(released)
        and set(released) - {"*"} <= set(current)
        and all("=" in item or item.startswith("*") for item in set(current) - set(released))
    )


def find_breaking_changes(page):
    """Yields each name in the API `page` that is no longer public, or has changed incompatibly."""
    module = owner = None
    for line in page.splitlines():
        if line.startswith("## "):
            module = importlib.import_module(line.removeprefix("## "))
        for name, released in parse_entries(line):
            if line.startswith("- "):
                path, owner = f"{module.__name__}.{name}", getattr(module, name, None)
                value, is_public = owner, name in module.__all__
            elif name in REMOVED_MEMBERS or not inspect.isclass(owner):
                continue
            else:
                path, value = f"{owner.__name__}.{name}", api_reference.get_members(owner).get(name)
                is_public = value is not None or name in api_reference.get_attributes(owner)
            if not is_public:
                yield path
            elif released is not None and path not in REMOVED_CONSTRUCTORS:
                current = api_reference.get_parameters(value)
                expected = [CHANGED_PARAMETERS.get(name, {}).get(item, item) for item in released]
                if current is None or not is_compatible(current, expected):
                    yield path
        base = re.search(r"Extends `(\w+)`", line)
        if base and base[1] not in [cls.__name__ for cls in getattr(owner, "__mro__", ())[1:]]:
            yield f"the base class of {path}"


def test_api_page_is_current():
    page = api_reference.PAGE_PATH.read_text("utf-8")
    assert page == api_reference.generate_page(), "Run `python -m tests.release.api_reference`."


@pytest.mark.parametrize("path", sorted(API_DIRECTORY.glob("*.md")), ids=lambda path: path.stem)
def test_released_names_and_parameters_still_exist(path):
    assert list(find_breaking_changes(path.read_text("utf-8"))) == []


@pytest.mark.parametrize("path", sorted(API_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_released_flags_keep_their_defaults_and_choices(path):
    released, current = json.loads(path.read_text("utf-8")), api_reference.get_flags()
    for command, defaults in released["defaults"].items():
        for name in defaults.keys() - REMOVED_FLAGS:
            assert current["defaults"][command].get(name) == defaults[name], f"{command} --{name}"
    for name, choices in released["choices"].items():
        assert set(choices) <= set(current["choices"][name]), f"--{name}"


def test_breaking_changes_are_found():
    page = """
## tfa_ppo.utils.timer
- `Timer()` Extends `Network`.
  - `start()`
  - `stop(now)`
  - Attributes: `value`, `laps`.
- `Stopwatch()`
- Constants and aliases: `time`.
"""
    assert list(find_breaking_changes(page)) == [
        "the base class of tfa_ppo.utils.timer.Timer",
        "Timer.stop",
        "Timer.laps",
        "tfa_ppo.utils.timer.Stopwatch",
        "tfa_ppo.utils.timer.time",
    ]


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ("a b=1 * c=2", True),
        ("a b=1 d=0 * e=0 c=2", True),
        ("a b=1 c=2", True),
        ("a d=0 b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=2 * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_only_additions_are_compatible(current, expected):
    assert is_compatible(current.split(), ["a", "b=1", "*", "c=2"]) == expected
