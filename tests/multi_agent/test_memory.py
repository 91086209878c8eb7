import numpy as np
import pytest

import tfa_ppo
from tfa_ppo.errors import UserError

GROUPS = {"a": ["0", "1", "2", "3"], "p": ["p"]}


def make_step(step_index, agents="0123p"):
    number = {agent: 10 * "0123p".index(agent) + step_index for agent in agents}
    return (
        {a: {"x": np.full(3 if a == "p" else 2, n, np.float64)} for a, n in number.items()},
        {a: [n, n] if a == "p" else n for a, n in number.items()},
        {a: [np.ones(2) / 2, np.ones(4) / 4] if a == "p" else [1, 0] for a in agents},
        {a: n / 2 for a, n in number.items()},
        dict.fromkeys(agents, step_index * 0.5 if step_index else 0),
    )


def make_memory(steps, **options):
    memory = tfa_ppo.MultiAgentMemory(groups=GROUPS, **options)
    for step_index in range(steps):
        memory.update_memory(*make_step(step_index))
    return memory


@pytest.mark.parametrize("capacity", [1, 2, 256])
def test_get_memory_concatenates_steps_by_agent(capacity):
    memory = make_memory(3, capacity=capacity)
    observations, actions, probabilities, values, rewards, agents, steps = memory.get_memory("a")
    expected = [0, 1, 2, 10, 11, 12, 20, 21, 22, 30, 31, 32]
    assert (agents, steps) == (4, 3)
    assert actions.tolist() == observations["x"][:, 0].tolist() == (2 * values).tolist() == expected
    assert rewards.tolist() == [0, 0.5, 1] * 4
    assert probabilities.shape == (12, 2)
    _, actions, probabilities, *_, agents, steps = memory.get_memory("p")
    assert (actions.shape, agents, steps) == ((3, 2), 1, 3)
    assert [head.shape for head in probabilities] == [(3, 2), (3, 4)]


def test_reset_keeps_storage_and_earlier_results():
    memory = make_memory(2)
    buffer, earlier = memory._buffers["p"], memory.get_memory("p")[1]
    memory.reset_memory()
    assert memory.get_memory("p")[-1] == len(memory.get_memory("p")[1]) == 0
    memory.update_memory(*make_step(7))
    assert memory._buffers["p"] is buffer
    assert memory.get_memory("p")[1].tolist() == [[47, 47]]
    assert earlier.tolist() == [[40, 40], [41, 41]]


def test_get_flags_marks_inactive_agents_and_episode_ends():
    memory = make_memory(0)
    memory.update_memory(*make_step(0), done={"1": True})
    memory.update_memory(*make_step(1, "023"))
    acted, done = memory.get_flags("a")
    assert np.flatnonzero(~acted).tolist() == [3]
    assert np.flatnonzero(done).tolist() == [2]
    assert memory.get_memory("p")[-1] == 1


@pytest.mark.parametrize(
    ("corrupt_fields", "message"),
    [
        (lambda fields: fields[0].update(p={"x": np.zeros(9)}), r"agent p/observation/x .*\(9,\)"),
        (lambda fields: fields[4].pop("2"), "'2' has a policy_action but no reward"),
        (lambda fields: fields[1].update(q=0), "'q' is in no group"),
        (lambda fields: fields[1].update({"0": 0.5}), "agent 0/policy_action"),
    ],
)
def test_invalid_step_raises_and_stores_nothing(corrupt_fields, message):
    memory, fields = make_memory(1), make_step(1)
    corrupt_fields(fields)
    with pytest.raises(UserError, match=message):
        memory.update_memory(*fields)
    assert memory.get_memory("a")[-1] == memory.get_memory("p")[-1] == 1


def test_unknown_group_raises():
    with pytest.raises(UserError, match="Unknown group 'b'"):
        make_memory(0).get_memory("b")


def test_done_accepts_all_key_and_rejects_unknown_agent():
    memory = make_memory(1)
    memory.update_memory(*make_step(1), done={"__all__": True})
    assert memory.get_flags("a")[1].tolist() == [False, True] * 4
    with pytest.raises(UserError, match="Agent 0 is in no group"):
        memory.update_memory(*make_step(2), done={0: True})


def test_integer_observation_is_promoted_to_float():
    memory = tfa_ppo.MultiAgentMemory(groups={"p": ["p"]})
    for coin in (1, 0.5, 2):
        memory.update_memory({"p": {"coin": coin, "day": 3}}, *make_step(0, "p")[1:])
    observations = memory.get_memory("p")[0]
    assert observations["coin"].tolist() == [1, 0.5, 2] and observations["day"].dtype.kind == "i"
