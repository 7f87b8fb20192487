# Each recipe on a task that suits it. Solved is 400 on CartPole-v1, and 800 on InvertedPendulum-v5.
envs: CartPole-v1
seeds: 3
hyperparams:
  eval_freq: 0
  eval_episodes: 1
settings:
  spinning_up: {recipe: spinning_up, n_timesteps: 100_000}
  value_clipped: {recipe: value_clipped, n_timesteps: 200_000, envs: InvertedPendulum-v5}
  monte_carlo: {recipe: monte_carlo, n_timesteps: 200_000}
  kl_penalty: {recipe: kl_penalty, n_timesteps: 200_000}
  soft_old_policy: {recipe: soft_old_policy, n_timesteps: 100_000}
  q_assisted: {recipe: q_assisted, n_timesteps: 50_000, envs: InvertedPendulum-v5}
  vanilla_pg: {recipe: vanilla_pg, n_timesteps: 1_500_000}
  dqn: {recipe: dqn, n_timesteps: 60_000}
