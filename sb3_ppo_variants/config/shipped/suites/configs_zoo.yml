# RL Zoo's own values under each objective, on the seeds and episodes of the suite `configs`.
envs: [CartPole-v1, Pendulum-v1, Acrobot-v1, MountainCar-v0, LunarLander-v3]
seeds: 5
hyperparams:
  by_objective: null
  eval_freq: 0
  final_eval_episodes: 100
settings:
  clip: {objective: clip}
  fixed_kl: {objective: fixed_kl}
  adaptive_kl: {objective: adaptive_kl}
