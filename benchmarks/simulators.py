"""CartPole with a configurable step time. Workers import this, so it imports only Gymnasium."""

import time
from typing import Any

import gymnasium


class Burner(gymnasium.Wrapper):
    """Consumes `seconds` of CPU time per step, so only more cores increase throughput.

    With `uneven`, `seconds` is the mean of an exponential distribution, sampled per instance.
    """

    def __init__(self, seconds: float = 0.001, uneven: bool = False) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._seconds, self._uneven = seconds, uneven

    def step(self, action: Any) -> Any:
        scale = self.np_random.exponential() if self._uneven else 1
        deadline = time.thread_time() + scale * self._seconds
        while time.thread_time() < deadline:
            pass
        return self.env.step(action)


class Sleeper(gymnasium.Wrapper):
    """Sleeps for `seconds` per step, so that many workers can run concurrently on few cores."""

    def __init__(self, seconds: float = 0.001) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self._seconds)
        return self.env.step(action)
