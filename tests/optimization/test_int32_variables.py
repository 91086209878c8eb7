"""No XLA program of an agent receives an int32 variable, which a GPU keeps in host memory."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.agents.off_policy import fakes as off_policy
from tests.agents.ppo import fakes as ppo
from tests.xla_variables import assert_no_int32_variables_in_xla
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo._optimization.traced_functions import TraceCache
from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent
from tfa_ppo.networks.q_network import QNetwork
from tfa_ppo.utils import common


def make_dqn(**settings):
    network = QNetwork(
        off_policy.VECTOR_SPEC,
        off_policy.DISCRETE_ACTION_SPEC,
        fc_layer_params=[4],
        dropout_layer_params=[0.5],
    )
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    return off_policy.make_dqn_agent(
        q_network=network, optimizer=optimizer, target_update_period=2, **settings
    )


def test_dqn_counts_steps_in_int32_variable():
    counter = tf.Variable(0)
    agent = off_policy.make_dqn_agent(train_step_counter=counter, jit_compile=True)
    rows = off_policy.convert_to_tensors(off_policy.make_rows_for(agent))
    with assert_no_int32_variables_in_xla():
        agent.train(rows)
        common.function(agent.train)(rows)
    assert counter.numpy() == 2


@pytest.mark.parametrize(
    "make_agent", [make_dqn, off_policy.make_sac_agent, off_policy.make_reinforce_agent]
)
def test_one_step_update_captures_no_int32_variable(make_agent):
    agent = make_agent(train_step_counter=tf.Variable(0), jit_compile=True)
    rows = off_policy.convert_to_tensors(off_policy.make_rows_for(agent))
    with assert_no_int32_variables_in_xla():
        tf.function(agent.train, autograph=False).get_concrete_function(rows)
    (trace,) = agent._training.compiled.trace_cache.traces.values()
    assert tf.int32 not in [variable.dtype for variable in trace.function.variables]


@pytest.mark.parametrize("is_distributed", [False, True])
def test_ppo_loss_reads_int32_counter(is_distributed, monkeypatch):
    class CountingAgent(PPOClipAgent):
        def get_loss(self, *args, **kwargs):
            loss, terms = super().get_loss(*args, **kwargs)
            return loss, {**terms._asdict(), "step": self.train_step_counter + 0}

    monkeypatch.setattr(Replicas, "distributed", is_distributed)
    boundary = "gradient" if is_distributed else "loop"
    agent = ppo.make_agent(CountingAgent, train_step_counter=tf.Variable(7), jit_compile=boundary)
    rows, final = ppo.make_random_rollout(np.random.default_rng(0), 2, 3)
    with assert_no_int32_variables_in_xla():
        for _ in range(2):
            agent.train(rows, final_time_step=final)
    assert agent.statistics()["step"] == 8


def test_program_reads_and_writes_int32_variables_in_loops_and_branches():
    counter, table = tf.Variable(5), tf.Variable([10, 20, 30])

    def update(count):
        def add_entry(index):
            tf.cond(index > 0, lambda: counter.assign_add(table.sparse_read(index)), lambda: 0)
            return [index + 1]

        tf.while_loop(lambda index: index < count, add_entry, [0])
        table.scatter_nd_add([[0]], [counter])
        return counter.read_value()

    program = TraceCache(update, True, counter.device)
    with assert_no_int32_variables_in_xla():
        results = [program(tf.constant(3)), common.function(lambda: program(tf.constant(2)))()]
    assert [(x.dtype, int(x)) for x in results] == [(tf.int32, 55), (tf.int32, 75)]
    assert (counter.numpy(), table.numpy().tolist()) == (75, [140, 20, 30])
