"""A fake trainer without TensorFlow, whose every metric depends on all previous steps."""

import dataclasses
import random
from pathlib import Path

import numpy as np

from tfa_ppo.training import export
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.evaluation import evaluator
from tfa_ppo.training.run_directory import metrics_log
from tfa_ppo.training.run_directory.checkpoints import Checkpoints
from tfa_ppo.training.runtime import global_random


class FakeAgent:
    def __init__(self, size=3):
        self.weights, self.updates, self.draws = np.zeros(size), 0, 0

    def get_state(self):
        training = {"updates": self.updates, "draws": self.draws}
        return {"policy": {"weights": self.weights.copy()}, "training": training}

    def set_state(self, state):
        if state["policy"]["weights"].shape != self.weights.shape:
            raise ValueError("weights has another shape")
        self.weights = state["policy"]["weights"].copy()
        self.updates, self.draws = state["training"]["updates"], state["training"]["draws"]


class FakeTrainer:
    """Advances 10 steps per iteration."""

    snapshots = ()

    def __init__(self, config, owns_process=False):
        global_random.set_seed(config.seed)  # As `trainer_factory.create_trainer` does.
        self.config = dataclasses.replace(
            config, epochs=config.epochs or 4, activation=config.activation or "tanh"
        )
        self.step = 0
        self.agents = {"policy": FakeAgent(config.env_kwargs.get("size", 3))}

    def train_one_step(self):
        agent = self.agents["policy"]
        agent.draws += 1
        agent.updates += 1
        noise = np.random.default_rng([self.config.seed, agent.draws]).normal(size=3)
        noise += np.random.normal() * random.random()  # Uses the global RNGs.
        agent.weights = 0.9 * agent.weights + np.resize(noise, agent.weights.shape)
        agent.weights -= 5 * (agent.updates > 8)  # Makes the last policy worse than the best.
        self.step += 10
        return {"episode_return": agent.weights.sum(), "loss": np.float32(0.5), "kl": float("nan")}

    def get_state(self):
        return {"step": self.step, "agents": {"policy": self.agents["policy"].get_state()}}

    def set_state(self, state):
        self.step = state["step"]
        self.agents["policy"].set_state(state["agents"]["policy"])
        return ["Episodes were restarted."] if self.config.env == "Forgetful" else []

    def describe(self):
        return {"kind": "single", "groups": {"policy": {}}}

    def close(self):
        pass


def install(monkeypatch):
    """Patches trainer creation, evaluation, export and agent loading with the fakes."""

    def evaluate(
        config, description, agents, *, episodes, greedy, seed, video, snapshots, constraints
    ):
        agents["policy"].draws += 1  # Action sampling advances the RNG.
        np.random.random()
        print("a simulator's chatter")
        mean = float(agents["policy"].weights.sum()) + (0 if greedy else 1000)
        return {"mean_return": mean, "ci95": 1.0 if episodes > 1 else None, "episodes": episodes}

    def export_agents(agents, config, description, directory, step):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "step").write_text(str(step))
        return []

    monkeypatch.setattr(trainer_factory, "create_trainer", FakeTrainer)
    monkeypatch.setattr(evaluator, "evaluate", evaluate)
    monkeypatch.setattr(export, "export_agents", export_agents)
    monkeypatch.setattr(
        agent_factory, "build_agents_from_description", lambda *_: {"policy": FakeAgent()}
    )


def read_untimed_metrics(directory):
    rows = metrics_log.read(directory)
    return [{name: value for name, value in row.items() if name[-2:] != "_s"} for row in rows]


def read_weights(directory):
    state = Checkpoints(Path(directory)).load_newest()
    return state["learner"]["agents"]["policy"]["policy"]["weights"].tolist()


def read_contents(directory):
    """Returns every path under `directory`, mapped to its bytes (False for a directory)."""
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}
