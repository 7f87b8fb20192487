# Our clip objective beside Stable-Baselines3's PPO, on its defaults, stopped while both still improve.
conf_file: ../defaults.yml
envs: [LunarLander-v3, Hopper-v5]
seeds: 10
hyperparams:
  n_timesteps: 51_200
  normalize: true
  eval_freq: 0
  eval_episodes: 1
  final_eval_episodes: 1
settings:
  ppo_variant: {algo: ppo_variant}
  sb3: {algo: ppo}
