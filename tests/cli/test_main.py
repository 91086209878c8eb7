import functools
import json
import os
import pathlib
import shlex
import signal
import subprocess
import sys

import pytest

import tfa_ppo
from tests.training import fakes
from tfa_ppo.cli import evaluate, main, seeds
from tfa_ppo.training.run_directory import metadata as run_metadata

TRAIN = "train --env=Fake --total_steps=100 --checkpoint_every=30"


@pytest.fixture
def run_cli(monkeypatch, tmp_path, capsys):
    fakes.install(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def run_command(command, status=0):
        assert main.main(shlex.split(command)) == status
        return capsys.readouterr()

    return run_command


def test_help_and_usage_errors_import_neither_numpy_nor_tensorflow():
    program = """
import sys
from tfa_ppo.cli import main
assert main.main([]) == 0
for command in main._COMMANDS:
    assert main.main([command, "--help"]) == 0 and main.main([command, "--typo"]) == 2
assert not {"numpy", "tensorflow"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--[no]normalize_rewards" in result.stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --learning_rat=1", "Unknown flag --learning_rat. Did you mean --learning_rate?"),
        ("train --lr 1", "Did you mean --learning_rate?"),
        ("train --gamma=2", "Bad value '2' for --gamma: must be at most 1."),
        ("train --gamma --seed=1", "--gamma needs a value"),
        ("train --nonormalize_rewards=true", "takes no value"),
        ("train --root_dir=run", "No environment"),
        ("train --env=Fake", "No run directory"),
        ("train --env=Fake --root_dir=gs://bucket/run", "not a URL"),
        ("train CartPole-v1", "Unexpected argument 'CartPole-v1'"),
        ("train --flagfile=absent", "Cannot read the flagfile 'absent'"),
        (f"{TRAIN} --root_dir=run --seeds=1,1", "different seeds"),
        ("evaluate", "No run was given"),
        ("evaluate run", "run is not a run directory"),
        ("evaluate a b", "Unexpected argument 'b'"),
        ("evaluate run --episodes=0", "at least 1"),
        ("plot", "at least one run"),
        ("plot run", "run is not a run directory"),
        ("plot run --output=x.doc", "must end in .png"),
        ("check", "No environment"),
    ],
)
def test_usage_error_prints_one_line_and_writes_no_files(run_cli, tmp_path, command, message):
    out, err = run_cli(command, status=2)
    assert message in err and err.count("\n") == 1 and not out
    assert not fakes.read_contents(tmp_path)


def test_later_flags_override_and_invalid_flag_reports_line_number(run_cli, tmp_path):
    (tmp_path / "a.flags").write_text("--seed=2\n--gamma=0.5\n--nonormalize_rewards\n")
    run_cli(f"{TRAIN} --root_dir run --seed=1 --flagfile a.flags --gamma 0.7 --log-std-init -1")
    stored = run_metadata.read("run")["flags"]
    names = ("seed", "gamma", "normalize_rewards", "log_std_init")
    assert [stored[name] for name in names] == ["2", "0.7", "false", "-1.0"]
    (tmp_path / "a.flags").write_text("--seed=2\n--gamma=0,5\n")
    assert "a.flags, line 2: Bad value '0,5'" in run_cli("train --flagfile=a.flags", status=2).err


def test_flags_txt_reproduces_run(run_cli):
    run_cli(f"""{TRAIN} --root_dir='my runs/#1' --seed=3 --env_kwargs='{{"a": "é #\\n"}}'""")
    run_cli("train --flagfile='my runs/#1/flags.txt' --root_dir=again")
    assert run_metadata.read("again")["flags"] == run_metadata.read("my runs/#1")["flags"] | {
        "root_dir": "again"
    }
    assert fakes.read_untimed_metrics("again") == fakes.read_untimed_metrics("my runs/#1")


def test_final_summary_lists_existing_paths_and_valid_commands(run_cli):
    lines = run_cli(f"{TRAIN} --root_dir='my run'").out.splitlines()
    assert lines[0].startswith("Trained for 100 steps")
    assert all(os.path.exists(line.split(maxsplit=1)[1]) for line in lines[1:5])
    assert "100 greedy episodes" in run_cli(lines[6].removeprefix("  tfa-ppo")).out
    assert run_cli(lines[7].removeprefix("  tfa-ppo")).out == "Wrote my run/curves.png\n"


def test_unknown_environment_prints_one_line_and_creates_no_directory(tmp_path, capsys):
    assert main.main(["train", "--env=CartPol-v1", f"--root_dir={tmp_path}/runs/a"]) == 2
    error = capsys.readouterr().err
    assert "CartPol-v1" in error and error.count("\n") == 1
    assert not fakes.read_contents(tmp_path)


def test_check_fails_only_for_invalid_environment(run_cli, tmp_path):
    (tmp_path / "broken.py").write_text(
        "import gymnasium\n"
        "def make():\n"
        "    env = gymnasium.make('CartPole-v1', disable_env_checker=True)\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda reward: float('nan'))\n"
    )
    assert "is ready for training" in run_cli("check CartPole-v1 --steps=50 --gamma=0.9").out
    assert "reward" in run_cli("check broken.py:make --steps=50", status=1).out


def test_train_resumes_from_root_dir_alone_after_sigterm(run_cli, monkeypatch):
    original_step = fakes.FakeTrainer.train_one_step

    def step_with_sigterm(self):
        if self.step == 30:
            signal.raise_signal(signal.SIGTERM)
        return original_step(self)

    monkeypatch.setattr(fakes.FakeTrainer, "train_one_step", step_with_sigterm)
    out = run_cli(f"{TRAIN} --root_dir=run --gamma=0.5", status=143).out
    assert "saved at step 40" in out and "tfa-ppo train --root_dir=run" in out
    assert "Continuing from step 40" in run_cli("train --root_dir=run").err
    assert "raise --total_steps" in run_cli("train --root_dir=run").err
    assert "120 steps" in run_cli("train --root_dir=run --total_steps=120").out


def test_evaluate_prints_only_strict_json(run_cli):
    run_cli(f"{TRAIN} --root_dir=run")
    out = run_cli("evaluate run --json --episodes=1 --nogreedy --checkpoint=60").out
    result = json.loads(out, parse_constant=pytest.fail)
    assert result["mean_return"] == 1000 + fakes.read_untimed_metrics("run")[5]["episode_return"]
    assert (result["ci95"], result["episodes"], result["step"]) == (None, 1, 60)


def test_seeds_directory_supports_evaluate_and_plot_and_rejects_conflicts(run_cli, tmp_path):
    for seed in (2, 10):
        run_cli(f"{TRAIN} --root_dir=all/seed_{seed} --seed={seed}")
    first, second = (sum(fakes.read_weights(f"all/seed_{seed}")) for seed in (2, 10))
    result = json.loads(run_cli("evaluate all --json").out)
    assert [seed_result["train_seed"] for seed_result in result["seeds"]] == [2, 10]
    assert result["mean_return"] == pytest.approx((first + second) / 2)
    assert result["ci95"] == pytest.approx(12.706 * abs(first - second) / 2, rel=1e-3)
    run_cli("plot all all/seed_2 --x=time --metric=episode_return,loss --output=both.svg")
    assert "all (2 seeds, 95% interval)" in (tmp_path / "both.svg").read_text()
    assert "Did you mean loss?" in run_cli("plot all --metric=los", status=2).err
    assert "--gamma=0.5" in run_cli(f"{TRAIN} --root_dir=all --seeds=3 --gamma=.5", status=2).err


def test_seeds_directory_resumes_with_stored_flags(run_cli, monkeypatch):
    run_cli(f"{TRAIN} --root_dir=all/seed_2 --seed=2 --gamma=0.5")
    assert "add --seeds=2" in run_cli("train --root_dir=all", status=2).err
    monkeypatch.setattr(seeds, "train", lambda config, *_: print(config.root_dir, config.gamma))
    assert run_cli("train --root_dir=all --seeds=2,3").out == "all 0.5\n"


@pytest.mark.parametrize(
    ("error", "message"), [(SystemExit(0), "called sys.exit(0)"), (MemoryError(), "Out of memory")]
)
def test_main_reports_location_of_system_exit(run_cli, monkeypatch, error, message):
    def raise_error(self):
        raise error

    monkeypatch.setattr(fakes.FakeTrainer, "train_one_step", raise_error)
    line = run_cli(f"{TRAIN} --root_dir=run", status=1).err.splitlines()[-1]
    assert message in line and "test_main.py:" in line


def test_stop_signal_is_acknowledged_before_iteration_ends(run_cli, monkeypatch, capsys):
    original_step, stderr_outputs = fakes.FakeTrainer.train_one_step, []

    def step_with_sigint(self):
        signal.raise_signal(signal.SIGINT)
        stderr_outputs.append(capsys.readouterr().err)
        return original_step(self)

    monkeypatch.setattr(fakes.FakeTrainer, "train_one_step", step_with_sigint)
    run_cli(f"{TRAIN} --root_dir=run", status=130)
    assert "Stopping after this iteration" in stderr_outputs[0]


def test_format_result_prints_one_line_per_agent():
    result = {"mean_return": 0, "ci95": None, "episodes": 1, "greedy": True, "step": 1}
    result |= {"vs_random/A/win": 1, "vs_random/A/loss": 0, "vs_random/B/win": 0.5}
    lines = evaluate.format_result(result).splitlines()[1:]
    assert lines == ["  vs_random/A: win 1, loss 0", "  vs_random/B: win 0.5"]


def test_unexpected_error_prints_one_line_unless_raised_by_user_code(run_cli, monkeypatch):
    command = "train --env=Fake --root_dir=run"
    monkeypatch.setattr(
        fakes.FakeTrainer, "train_one_step", staticmethod(functools.partial(int, "x"))
    )
    last_line = run_cli(command, status=1).err.splitlines()[-1]
    assert last_line.startswith("error: ValueError: invalid literal")
    monkeypatch.setattr(fakes.FakeTrainer, "train_one_step", lambda trainer: int("x"))
    with pytest.raises(ValueError, match="invalid literal"):
        run_cli(command)


def test_commands_enable_gpu_memory_growth(run_cli, monkeypatch):
    for command in ("train --env=Fake --total_steps=10 --root_dir=run", "evaluate run"):
        monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
        run_cli(command)
        assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


def test_train_reports_reward_wrappers_with_returns(run_cli, monkeypatch):
    description = {"kind": "single", "groups": {"policy": {}}, "reward_wrappers": ["Bonus"]}
    monkeypatch.setattr(fakes.FakeTrainer, "describe", lambda trainer: description)
    out, err = run_cli("train --env=Fake --total_steps=10 --root_dir=run")
    assert "come out of Bonus" in out and "come out of Bonus" in err


def test_flagfile_of_version_1_run_implies_its_clips(run_cli):
    flags = pathlib.Path(__file__).parents[1] / "release/stored/1.0.0/graph/flags.txt"
    run_cli(f"train --flagfile={shlex.quote(str(flags))} --root_dir=again")
    config = tfa_ppo.load_run("again").config
    assert (config.observation_clip, config.reward_clip) == (10, 10)
