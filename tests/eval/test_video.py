import contextlib
import os

import imageio.v2 as imageio
import numpy as np
import pytest

from tests.eval.fakes import ConstantPolicy, create_countdown_batch
from tfa_ppo._rollout import video
from tfa_ppo.environments import graph
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.eval.episodes import evaluate_policy


@pytest.mark.parametrize("name", ["video.gif", "video.mp4"])
def test_video_contains_each_step_of_first_environment(name, tmp_path):
    env = create_countdown_batch(3, 2)
    with video.record_video(env, tmp_path / name) as on_step:
        evaluate_policy(env, ConstantPolicy(), 2, on_step=on_step)
    shades = [frame[0, 0, 0] for frame in imageio.mimread(tmp_path / name)]
    np.testing.assert_allclose(np.array(shades, float), [120, 80, 40, 0], atol=3)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("name", "message"),
    [("video.gif", "no RGB array"), ("video.mp4", "no RGB array"), ("video.txt", "ends in .mp4")],
)
def test_failed_recording_raises_and_leaves_no_file(name, message, tmp_path):
    env = graph.make("CartPole-v1")
    with (
        pytest.raises(UserError, match=message),
        video.record_video(env, tmp_path / name) as on_step,
    ):
        on_step(env.reset())
    assert not list(tmp_path.iterdir())


def test_gif_over_memory_limit_raises(monkeypatch, tmp_path):
    monkeypatch.setattr("tfa_ppo._core.memory_limit.get_memory_limit", lambda: 5000)
    env = create_countdown_batch(5)
    recorder = video.record_video(env, tmp_path / "video.gif")
    with pytest.raises(UserError, match="fewer episodes"), recorder as on_step:
        evaluate_policy(env, ConstantPolicy(), 1, on_step=on_step)
    assert not list(tmp_path.iterdir())


def test_incomplete_mp4_does_not_replace_previous_video(monkeypatch, tmp_path):
    get_writer = imageio.get_writer

    @contextlib.contextmanager
    def get_truncating_writer(path, **options):
        with get_writer(path, **options) as writer:
            yield writer
        os.truncate(path, 100)

    monkeypatch.setattr(imageio, "get_writer", get_truncating_writer)
    env, path = create_countdown_batch(3), tmp_path / "video.mp4"
    path.write_text("previous")
    with pytest.raises(TrainingError, match="incomplete"), video.record_video(env, path) as on_step:
        evaluate_policy(env, ConstantPolicy(), 1, on_step=on_step)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"


def test_video_is_written_through_symbolic_link(tmp_path):
    env, link = create_countdown_batch(3), tmp_path / "link.gif"
    link.symlink_to("videos/target.gif")
    with video.record_video(env, link) as on_step:
        evaluate_policy(env, ConstantPolicy(), 1, on_step=on_step)
    assert link.is_symlink() and len(imageio.mimread(tmp_path / "videos/target.gif")) == 4
