# Table 1 of the PPO paper (Schulman et al. 2017): 231 runs, scored by their last 100 training episodes.
conf_file: ../defaults.yml
envs: [HalfCheetah-v5, Hopper-v5, InvertedDoublePendulum-v5, InvertedPendulum-v5, Reacher-v5, Swimmer-v5, Walker2d-v5]
seeds: 3
hyperparams:
  n_timesteps: 1_000_000
  normalize: true
  eval_freq: 0
  eval_episodes: 1
  final_eval_episodes: 1
settings:
  unclipped: {objective: unclipped}
  clip_0.1: {objective: clip, clip_range: 0.1}
  clip_0.2: {objective: clip, clip_range: 0.2}
  clip_0.3: {objective: clip, clip_range: 0.3}
  adaptive_kl_0.003: {objective: adaptive_kl, objective_kwargs: {desired_kl: 0.003}}
  adaptive_kl_0.01: {objective: adaptive_kl, objective_kwargs: {desired_kl: 0.01}}
  adaptive_kl_0.03: {objective: adaptive_kl, objective_kwargs: {desired_kl: 0.03}}
  fixed_kl_0.3: {objective: fixed_kl, objective_kwargs: {kl_coef: 0.3}}
  fixed_kl_1: {objective: fixed_kl, objective_kwargs: {kl_coef: 1}}
  fixed_kl_3: {objective: fixed_kl, objective_kwargs: {kl_coef: 3}}
  fixed_kl_10: {objective: fixed_kl, objective_kwargs: {kl_coef: 10}}
