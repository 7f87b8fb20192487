# The shipped configs that have been measured, on seeds that no study used.
envs: [CartPole-v1, Pendulum-v1, Acrobot-v1, MountainCar-v0, LunarLander-v3]
seeds: 5
hyperparams:
  eval_freq: 0
  final_eval_episodes: 100
settings:
  clip:
    objective: clip
    envs: [CartPole-v1, Pendulum-v1, Acrobot-v1, MountainCar-v0, LunarLander-v3, Hopper-v5, Walker2d-v5]
  fixed_kl: {objective: fixed_kl}
  adaptive_kl:
    objective: adaptive_kl
    envs: [CartPole-v1, Pendulum-v1, Acrobot-v1, MountainCar-v0, LunarLander-v3, HalfCheetah-v5]
