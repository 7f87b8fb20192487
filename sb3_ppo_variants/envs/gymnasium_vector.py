from sb3_ppo_variants.envs.batched import GymnasiumVecEnv as GymnasiumVecEnv
