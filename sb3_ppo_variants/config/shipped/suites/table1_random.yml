# The zero of Table 1's normalised scores: a random policy, over 100 episodes a seed.
conf_file: ../defaults.yml
envs: [HalfCheetah-v5, Hopper-v5, InvertedDoublePendulum-v5, InvertedPendulum-v5, Reacher-v5, Swimmer-v5, Walker2d-v5]
seeds: 3
settings:
  random: {baseline: random, final_eval_episodes: 100}
