# The three objectives on classic control, each on the task's shipped config.
envs: [CartPole-v1, Pendulum-v1, Acrobot-v1]
seeds: 5
hyperparams:
  n_timesteps: 200_000
settings:
  clip: {objective: clip}
  fixed_kl: {objective: fixed_kl}
  adaptive_kl: {objective: adaptive_kl}
