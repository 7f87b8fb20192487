# Each recipe's changes to its algorithm's defaults. `discrete` and `continuous` hold what depends on the actions, and a
# recipe that has only one of them needs that kind. `rollout_size` is divided among the envs of all ranks.

spinning_up:
  rollout_size: 4000
  batch_size: null
  gae_lambda: 0.97
  max_grad_norm: null
  policy_kwargs: {optimizer_kwargs: {eps: 1.0e-8}}
  learning_rate: 3.0e-4
  n_epochs: 80
  target_kl: 0.01
  critic_learning_rate: 1.0e-3
  critic_epochs: 80

value_clipped:
  clip_range: 0.1
  clip_range_vf: 0.1
  vf_clip_mode: max
  vf_coef: 0.5
  max_grad_norm: 0.1
  learning_rate: 1.0e-4
  n_epochs: 10
  batch_size: 64
  normalize_advantage: false

monte_carlo:
  gae_lambda: 1.0
  standardize_returns: true
  recompute_advantage: returns
  batch_size: null
  ent_coef: 0.01
  max_grad_norm: null
  normalize_advantage: false
  policy_kwargs: {net_arch: [64, 32], ortho_init: false, optimizer_kwargs: {betas: [0.9, 0.99], eps: 1.0e-8}}
  discrete: {n_steps: 2000, n_epochs: 4, learning_rate: 2.0e-3}
  continuous: {n_steps: 4000, n_epochs: 80, learning_rate: 3.0e-4, fixed_std: 0.5, tanh_mean: true}

kl_penalty:
  n_steps: 256
  batch_size: 64
  n_epochs: 1
  gae_lambda: 1.0
  learning_rate: 1.0e-3
  vf_coef: 1.0
  max_grad_norm: null
  normalize_advantage: false
  objective: adaptive_kl
  objective_kwargs: {kl_coef: 3.0, desired_kl: 0.001}

soft_old_policy:
  vf_coef: 1.0
  extensions: {averaged_reference: {tau: 0.5}}

q_assisted:
  vf_coef: 1.0
  continuous:
    extensions: {q_assist: {coef: 0.5}}

vanilla_pg:
  objective: unclipped
  batch_size: null
  n_epochs: 1

dqn:
  algo: dqn
  train_freq: 4
  target_update_interval: 4
  tau: 0.02
  # With SB3's rate, batch and network, it learns nothing of CartPole in 100,000 steps.
  discrete: {learning_rate: lin_1e-3, batch_size: 128, policy_kwargs: {net_arch: [256, 256]}}
