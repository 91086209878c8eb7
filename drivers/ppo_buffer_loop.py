"""Solves CartPole with `PPOBuffer`: your networks, loss and loop, the library's storage and GAE.

python -m drivers.ppo_buffer_loop
"""

from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import tfa_ppo

NUM_ENVS, STEPS, EPOCHS, MINIBATCHES = 64, 32, 10, 8
TARGET_RETURN = 475.0
MAX_ITERATIONS = 100


def create_mlp(outputs: int) -> keras.Model:
    hidden = [keras.layers.Dense(64, "tanh") for _ in range(2)]
    head = keras.layers.Dense(outputs, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((4,)), *hidden, head])


class Learner:
    """An actor, a critic and PPO's clipped loss."""

    def __init__(self) -> None:
        self.actor, self.critic = create_mlp(2), create_mlp(1)
        self.weights = self.actor.trainable_variables + self.critic.trainable_variables
        self.optimizer = keras.optimizers.Adam(1e-3, clipnorm=0.5)
        self.optimizer.build(self.weights)

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def forward(self, obs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the log-probabilities of both actions, and the value."""
        return tf.nn.log_softmax(self.actor(obs)), self.critic(obs)[:, 0]

    @tf.function(jit_compile=True)
    def train(self, rollout: dict[str, tf.Tensor], minibatches: tf.Tensor) -> None:
        for indices in minibatches:
            batch = {name: tf.gather(column, indices) for name, column in rollout.items()}
            advantages = batch["adv"] - tf.reduce_mean(batch["adv"])
            advantages /= tf.math.reduce_std(advantages) + 1e-8
            with tf.GradientTape() as tape:
                log_probs, value = self.forward(batch["obs"])
                action_log_probs = tf.reduce_sum(log_probs * tf.one_hot(batch["action"], 2), 1)
                ratio = tf.exp(action_log_probs - batch["action_log_prob"])
                surrogate = tf.minimum(
                    ratio * advantages, tf.clip_by_value(ratio, 0.8, 1.2) * advantages
                )
                loss = tf.reduce_mean(0.5 * tf.square(value - batch["return"]) - surrogate)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)


def collect_rollout(
    learner: Learner, envs: Any, obs: Any, buffer: Any, rng: np.random.Generator
) -> Any:
    """Fills `buffer`, starting at `obs`, and returns the next rollout's first observation."""
    for _ in range(STEPS):
        log_probs, value = map(np.asarray, learner.forward(obs))
        action = np.argmax(log_probs + rng.gumbel(size=log_probs.shape), 1)
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        done, needs_bootstrap = terminated | truncated, truncated & ~terminated
        buffer.insert(
            obs,
            action,
            0.1 * reward,  # Scales returns to about 1 to 10 for the critic.
            ~done,
            value,
            log_probs[np.arange(NUM_ENVS), action],
            bootstrap_value=needs_bootstrap * learner.forward(next_obs)[1].numpy()
            if needs_bootstrap.any()
            else None,
        )
        obs = envs.reset(options={"reset_mask": done})[0] if done.any() else next_obs
    buffer.compute_returns_and_advantage(learner.forward(obs)[1], gamma=0.99, gae_lambda=0.95)
    return obs


def evaluate_policy(learner: Learner, seed: int) -> float:
    """Returns the mean return of 100 greedy episodes, run in one vector environment."""
    envs = gymnasium.make_vec("CartPole-v1", 100)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(100), np.ones(100, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(np.argmax(learner.forward(obs)[0], 1))
        returns += reward * running
        running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean())


def main(seed: int = 0) -> float:
    """Trains until the greedy policy reaches the target; returns its mean on new episodes."""
    keras.utils.set_random_seed(seed)
    learner, rng = Learner(), np.random.default_rng(seed)
    buffer = tfa_ppo.PPOBuffer((4,), (), NUM_ENVS * STEPS, num_envs=NUM_ENVS, action_dtype=np.int32)
    manual_reset = {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
    envs = gymnasium.make_vec("CartPole-v1", NUM_ENVS, "sync", vector_kwargs=manual_reset)
    obs, _ = envs.reset(seed=seed)
    for iteration in range(1, MAX_ITERATIONS + 1):
        obs = collect_rollout(learner, envs, obs, buffer, rng)
        order = [rng.permutation(len(buffer)) for _ in range(EPOCHS)]
        learner.train(buffer.get(), np.reshape(order, (EPOCHS * MINIBATCHES, -1)))
        buffer.clear()
        if iteration % 5 == 0:
            mean = evaluate_policy(learner, seed + iteration)
            print(f"step {iteration * NUM_ENVS * STEPS:,}: greedy return {mean:.1f}")
            if mean >= (TARGET_RETURN + 500) / 2:
                break
    envs.close()
    mean = evaluate_policy(learner, seed + MAX_ITERATIONS + 1)
    print(f"Mean greedy return over 100 episodes: {mean:.1f}")
    return mean


if __name__ == "__main__":
    main()
