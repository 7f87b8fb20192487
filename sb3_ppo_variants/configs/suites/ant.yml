# The three objectives on Ant, with their default coefficients and Table 1's protocol.
conf_file: ../defaults.yml
envs: [Ant-v5]
seeds: 3
hyperparams:
  n_timesteps: 1_000_000
  normalize: true
  eval_freq: 0
  eval_episodes: 1
  final_eval_episodes: 1
settings:
  clip: {objective: clip}
  fixed_kl: {objective: fixed_kl}
  adaptive_kl: {objective: adaptive_kl}
