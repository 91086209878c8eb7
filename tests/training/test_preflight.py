import pytest

import tfa_ppo
from tests.training import fakes
from tfa_ppo._core import memory_limit
from tfa_ppo.errors import UserError
from tfa_ppo.training.commands import check
from tfa_ppo.training.config import preflight


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state_size": 4}, "state_size is for StepwiseAgent"),
        ({"num_envs": 10**8}, "100,000,000 environments needs about .* GB"),
        ({"frame_stack": 10**10}, "lower num_envs, rollout_steps or frame_stack"),
        ({"hidden_sizes": (10**6, 10**6)}, "weights needs about 16,000.0 GB"),
        ({"memory": "gru", "memory_size": 10**6}, "lower hidden_sizes or memory_size"),
        ({"hidden_sizes": (17_000, 17_000), "shared_trunk": False}, "578,068,000 weights"),
        ({"workers": 100}, "lower workers"),
        ({"env_workers": 1000, "num_envs": 1000}, "or env_workers"),
    ],
)
def test_preflight_rejects_config_before_building_anything(
    monkeypatch, tmp_path, settings, message
):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 8 * 10**9)
    with pytest.raises(UserError, match=message):
        tfa_ppo.train(tfa_ppo.PPOConfig(env="Unknown", root_dir=tmp_path / "run", **settings))
    assert not list(tmp_path.iterdir())


def test_non_utf8_root_dir_is_rejected():
    with pytest.raises(UserError, match="is not UTF-8"):
        preflight.validate_config(tfa_ppo.PPOConfig(root_dir="caf\udce9"))


def test_ineffective_setting_logs_warning(caplog):
    preflight.validate_config(tfa_ppo.PPOConfig(memory="gru", memory_size=8, sequence_length=4))
    assert not caplog.messages
    preflight.validate_config(
        tfa_ppo.PPOConfig(memory_size=8, sequence_length=4, actor_output="logits")
    )
    reported_flags = [message.split()[0] for message in caplog.messages]
    assert reported_flags == ["--memory_size", "--sequence_length", "--actor_output"]


@pytest.mark.parametrize("name", ["stop_patience", "pretrain_epochs"])
def test_check_validates_settings_that_its_short_run_omits(monkeypatch, name):
    fakes.install(monkeypatch)
    config = tfa_ppo.PPOConfig(env="CartPole-v1", **{name: 2})
    last_finding = list(check.check_run(config, 2))[-1]
    assert last_finding.severity == "error" and f"--{name} counts" in str(last_finding)
