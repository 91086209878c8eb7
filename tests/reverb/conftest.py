import sys
import threading

import pytest

from tfa_ppo import reverb
from tfa_ppo.reverb import _waiting


@pytest.fixture
def start_server():
    """Returns a function that serves one table named "t", and returns the table and a client."""
    servers = []

    def start(sampler=None, remover=None, max_size=100, limiter=None, checkpointer=None, **options):
        fifo, limiter = reverb.selectors.Fifo(), limiter or reverb.rate_limiters.MinSize(1)
        table = reverb.Table("t", sampler or fifo, remover or fifo, max_size, limiter, **options)
        servers.append(reverb.Server([table], checkpointer=checkpointer))
        return table, servers[-1].localhost_client()

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def short_deadlock_delay(monkeypatch):
    """Reports a deadlock after about 0.3 s, and hides the threads that other tests left running."""
    monkeypatch.setattr(_waiting, "DEADLOCK_CHECK_DELAY", 0.1)
    stale_thread_ids = set(sys._current_frames()) - {threading.get_ident()}
    get_frames = sys._current_frames
    monkeypatch.setattr(
        sys,
        "_current_frames",
        lambda: {t: f for t, f in get_frames().items() if t not in stale_thread_ids},
    )
