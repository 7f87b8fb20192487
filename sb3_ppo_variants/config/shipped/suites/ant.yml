# The three objectives on Ant, with their default coefficients: under Table 1's protocol, and on the shipped config.
conf_file: ../defaults.yml
envs: [Ant-v5]
seeds: 1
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
  fixed_kl_shipped: {objective: fixed_kl, conf_file: null}
  adaptive_kl_shipped: {objective: adaptive_kl, conf_file: null}
  clip_shipped: {objective: clip, conf_file: null}
