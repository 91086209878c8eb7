"""PPO with the adaptive KL penalty alone."""

from typing import Any

import tensorflow as tf

from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.typing import types

__all__ = ["PPOKLPenaltyAgent"]


class PPOKLPenaltyAgent(PPOAgent):
    """`PPOAgent` with no ratio clipping. It takes that class's keyword-only arguments too."""

    def __init__(
        self,
        time_step_spec: types.TimeStep,
        action_spec: SpecNest,
        actor_net: NetworkLike,
        value_net: NetworkLike,
        num_epochs: int,
        initial_adaptive_kl_beta: float,
        adaptive_kl_target: float,
        adaptive_kl_tolerance: float,
        optimizer: types.Optimizer | None = None,
        use_gae: bool = True,
        use_td_lambda_return: bool = True,
        lambda_value: float = 0.95,
        discount_factor: float = 0.99,
        value_pred_loss_coef: float = 0.5,
        entropy_regularization: types.FloatOrReturningFloat = 0.0,
        policy_l2_reg: float = 0.0,
        value_function_l2_reg: float = 0.0,
        shared_vars_l2_reg: float = 0.0,
        normalize_observations: bool = False,
        normalize_rewards: bool = True,
        reward_norm_clipping: float = 0.0,
        log_prob_clipping: float = 0.0,
        gradient_clipping: float | None = None,
        value_clipping: float | None = None,
        kl_cutoff_coef: float = 0.0,
        kl_cutoff_factor: float | None = None,
        check_numerics: bool = False,
        debug_summaries: bool = False,
        compute_value_and_advantage_in_train: bool = True,
        update_normalizers_in_train: bool = True,
        aggregate_losses_across_replicas: bool = True,
        summarize_grads_and_vars: bool = False,
        train_step_counter: tf.Variable | None = None,
        name: str | None = None,
        **additions: Any,
    ) -> None:
        if kl_cutoff_coef > 0 and kl_cutoff_factor is None:
            raise UserError(f"kl_cutoff_coef is {kl_cutoff_coef}; pass a kl_cutoff_factor too.")
        super().__init__(
            time_step_spec=time_step_spec,
            action_spec=action_spec,
            actor_net=actor_net,
            value_net=value_net,
            num_epochs=num_epochs,
            initial_adaptive_kl_beta=initial_adaptive_kl_beta,
            adaptive_kl_target=adaptive_kl_target,
            adaptive_kl_tolerance=adaptive_kl_tolerance,
            optimizer=optimizer,
            use_gae=use_gae,
            use_td_lambda_return=use_td_lambda_return,
            lambda_value=lambda_value,
            discount_factor=discount_factor,
            value_pred_loss_coef=value_pred_loss_coef,
            entropy_regularization=entropy_regularization,
            policy_l2_reg=policy_l2_reg,
            value_function_l2_reg=value_function_l2_reg,
            shared_vars_l2_reg=shared_vars_l2_reg,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            reward_norm_clipping=reward_norm_clipping,
            log_prob_clipping=log_prob_clipping,
            gradient_clipping=gradient_clipping,
            value_clipping=value_clipping,
            kl_cutoff_coef=kl_cutoff_coef,
            kl_cutoff_factor=kl_cutoff_factor,
            check_numerics=check_numerics,
            debug_summaries=debug_summaries,
            compute_value_and_advantage_in_train=compute_value_and_advantage_in_train,
            update_normalizers_in_train=update_normalizers_in_train,
            aggregate_losses_across_replicas=aggregate_losses_across_replicas,
            summarize_grads_and_vars=summarize_grads_and_vars,
            train_step_counter=train_step_counter,
            name=name,
            importance_ratio_clipping=0.0,
            **additions,
        )
