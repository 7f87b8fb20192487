Pendulum-v1:
  algo: ppo_variant
  n_timesteps: 512
  policy: MlpPolicy
  normalize: true
  n_envs: 1
  learning_rate: lin_0.001
  n_steps: 128
  batch_size: 64
  n_epochs: 10
  gamma: 0.9
  gae_lambda: 0.95
  clip_range: 0.2
  normalize_advantage: true
  ent_coef: 0.0
  vf_coef: 0.5
  max_grad_norm: 0.5
  use_sde: false
  sde_sample_freq: -1
  stats_window_size: 100
  policy_kwargs:
    net_arch:
    - 4
  seed: 0
  device: auto
  objective: adaptive_kl
  objective_kwargs:
    kl_coef: 1.0
    desired_kl: 0.01
    band: 1.5
    factor: 2.0
    min_kl_coef: 0.0001
    max_kl_coef: 10000.0
  vf_clip_mode: clamp
  engine: auto
  n_threads: 1
  eval_freq: 256
  eval_episodes: 5
  final_eval_episodes: 2
  eval_deterministic: true
