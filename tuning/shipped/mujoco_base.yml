# Where the MuJoCo studies start. Recomputed advantages, a decaying rate and a smaller first deviation follow
# Andrychowicz et al. 2021, "What Matters in On-Policy Reinforcement Learning?".
default: &base
  policy: MlpPolicy
  n_timesteps: 1_000_000
  normalize: true
  n_envs: 4
  n_steps: 512
  batch_size: 128
  learning_rate: lin_3e-4
  recompute_advantage: gae
  policy_kwargs: {log_std_init: -1, net_arch: [128, 128]}

# With less noise or a shorter horizon, a hopper settles for standing still or for one dive.
Hopper-v5:
  <<: *base
  gamma: 0.995
  learning_rate: lin_6e-4
  policy_kwargs: {log_std_init: 0, net_arch: [128, 128]}
