import types

import pytest

from tfa_ppo.cli import main


@pytest.fixture
def migrate(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFA_PPO_TRACEBACK", "")

    def run(*arguments):
        status = main.main(["migrate", *map(str, arguments)])
        out, err = capsys.readouterr()
        return types.SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def rewrite_file(migrate, tmp_path):
    """Returns a function that migrates a file's content, and asserts that this is idempotent."""

    def run(content, name="program.py"):
        file = tmp_path / name
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        assert migrate(name, "--write").err == ""
        result = file.read_bytes()
        assert "Changed 0 of 1" in migrate(name, "--write").out
        assert file.read_bytes() == result
        return result.decode() if isinstance(content, str) else result

    return run
