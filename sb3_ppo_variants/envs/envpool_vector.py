from sb3_ppo_variants.envs.batched import EnvPoolVecEnv as EnvPoolVecEnv
