"""Records an evaluation as a video."""

import contextlib
import os
import pathlib
import shutil
from collections.abc import Callable, Iterator

import numpy as np

from tfa_ppo._core import importing, memory_limit, messages
from tfa_ppo._storage import atomic_files, output_directories
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.typing.types import PyEnv


@contextlib.contextmanager
def record_video(
    env: PyEnv, path: str | os.PathLike[str], *, fps: float = 30
) -> Iterator[Callable[..., None]]:
    """Yields an `on_step` callback for `evaluate_policy` that appends a frame to a video.

    Args:
        env: The environment to render. For a batch, the first environment is recorded.
        path: A .mp4 or .gif file. It is written only if the `with` body raises no exception.
        fps: The frames per second of the video.
    """
    path = pathlib.Path(path)
    if path.suffix not in (".mp4", ".gif"):
        raise UserError(f"Cannot write a video to {path}; use a path that ends in .mp4 or .gif.")
    imageio = importing.import_optional_module("imageio.v2", "video")
    if path.suffix == ".mp4":
        importing.import_optional_module("imageio_ffmpeg", "video")
        options = {"fps": fps, "macro_block_size": 2, "ffmpeg_log_level": "error"}
    else:
        options = {"duration": 1000 / fps, "loop": 0}
    output_path = path.resolve()  # The environment may change the working directory.
    if output_path.is_dir():
        raise UserError(f"Cannot write a video to {path}: it is a directory.")
    cleanup = contextlib.ExitStack()
    try:
        staging_directory = cleanup.enter_context(
            output_directories.create_staging_directory(output_path.parent)
        )
    except OSError as error:
        raise UserError(f"Cannot write a video to {path}: {error.strerror}.") from None
    staged_path = staging_directory / f"video{path.suffix}"  # FFmpeg needs a path with the suffix.
    buffered_bytes = 0

    def record_frame(time_step: object = None) -> None:
        nonlocal buffered_bytes
        frame = _render_frame(env)
        if path.suffix == ".gif":  # The writer keeps several copies of each frame in memory.
            buffered_bytes += 3 * frame.nbytes
            memory_limit.check_memory(
                buffered_bytes, f"Recording {path}", "record fewer episodes, or to .mp4"
            )
        writer.append_data(frame)

    try:
        with cleanup:
            with imageio.get_writer(staged_path, **options) as writer:
                yield record_frame
            if path.suffix == ".mp4":
                _check_mp4(staged_path)
            with (
                open(staged_path, "rb") as source,
                atomic_files.write_atomically(output_path) as file,
            ):
                shutil.copyfileobj(source, file)
    except OSError as error:
        raise TrainingError(
            f"Cannot write {path}: {messages.format_error_with_type(error)}"
        ) from error


def _check_mp4(path: pathlib.Path) -> None:
    """Raises an `OSError` if `path` is incomplete. imageio ignores the exit status of FFmpeg."""
    try:
        importing.import_optional_module("imageio_ffmpeg", "video").count_frames_and_secs(path)
    except RuntimeError as error:
        raise OSError("FFmpeg wrote an incomplete file; the disk may be full") from error


def _render_frame(env: PyEnv) -> np.ndarray:
    """Returns `env.render()` as a uint8 image; for a batch, that of the first environment."""
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    if frame is not None and env.batched:
        frame = frame[0]
    if np.ndim(frame) not in (2, 3):
        raise UserError(
            "env.render() returned no RGB array; video requires render_mode='rgb_array'."
        )
    return np.asarray(frame, np.uint8)
