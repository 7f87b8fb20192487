# RL Zoo's format. Unless an entry says otherwise, its values are those of RL Baselines3 Zoo 2.9.2
# (https://github.com/DLR-RM/rl-baselines3-zoo, MIT licence), which tuned them for the clip objective.
# Those under by_objective are from our own studies, to two or three digits, with budgets that are whole rollouts.

# SB3's defaults, and the policy that suits the observation space.
default:
  n_timesteps: 100_000

# ---- Classic control

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_1e-3
  clip_range: lin_0.2
  by_objective:
    adaptive_kl:
      n_timesteps: 99_840
      n_steps: 64
      batch_size: 64
      n_epochs: 11
      gae_lambda: 0.88
      learning_rate: lin_2.5e-3
      objective_kwargs: {desired_kl: 0.012}

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_envs: 4
  n_steps: 1024
  gamma: 0.9
  learning_rate: 1.0e-3
  use_sde: true
  sde_sample_freq: 4
  by_objective:
    clip:
      n_timesteps: 99_328
      n_steps: 256
      n_epochs: 15
      gamma: 0.967
      gae_lambda: 0.9
      learning_rate: lin_9.3e-4
      clip_range: 0.13
      ent_coef: 1.8e-4
      max_grad_norm: 1.4
      policy_kwargs: {net_arch: [128, 128], log_std_init: 0.12}
    fixed_kl:
      n_timesteps: 98_304
      n_epochs: 8
      gamma: 0.957
      gae_lambda: 0.85
      learning_rate: lin_8.1e-4
      ent_coef: 0.018
      max_grad_norm: 3.7
      policy_kwargs: {net_arch: [128, 128], log_std_init: -0.33}
      objective_kwargs: {kl_coef: 5.1}
    adaptive_kl:
      n_timesteps: 98_304
      n_steps: 512
      batch_size: 128
      n_epochs: 17
      gamma: 0.968
      gae_lambda: 0.72
      learning_rate: lin_5.1e-4
      ent_coef: 4.6e-4
      max_grad_norm: 0.32
      policy_kwargs: {net_arch: [128, 128], log_std_init: -0.2, activation_fn: nn.ReLU}
      objective_kwargs: {desired_kl: 0.0028}

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  normalize: true
  n_envs: 16
  n_steps: 256
  n_epochs: 4
  gae_lambda: 0.94
  by_objective:
    adaptive_kl: &acrobot
      n_timesteps: 999_424
      n_steps: 128
      n_epochs: 17
      gae_lambda: 0.916
      learning_rate: lin_5.6e-4
    fixed_kl:
      <<: *acrobot
      objective_kwargs: {kl_coef: 1.3}

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  normalize: true
  n_envs: 16
  n_steps: 16
  n_epochs: 4
  gae_lambda: 0.98
  by_objective:
    clip:
      <<: &mountain_car
        n_timesteps: 999_424
        n_steps: 64
        batch_size: 128
        n_epochs: 7
        gae_lambda: 0.977
        learning_rate: lin_1.8e-3
      clip_range: 0.13
    fixed_kl:
      <<: *mountain_car
      objective_kwargs: {kl_coef: 0.41}
    adaptive_kl:
      <<: *mountain_car
      n_epochs: 6
      gae_lambda: 0.962
      learning_rate: lin_2.3e-3
      objective_kwargs: {desired_kl: 0.013}

MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 20_000
  normalize: true
  n_steps: 8
  batch_size: 8
  gamma: 0.9999
  gae_lambda: 0.9
  learning_rate: 7.77e-5
  clip_range: 0.1
  ent_coef: 0.00429
  vf_coef: 0.19
  max_grad_norm: 5
  use_sde: true
  policy_kwargs: {log_std_init: -3.29, ortho_init: false}

# ---- Box2D

LunarLanderContinuous-v3: &lunar_lander
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 16
  n_steps: 1024
  n_epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  ent_coef: 0.01

LunarLander-v3:
  <<: *lunar_lander
  by_objective:
    fixed_kl:
      n_timesteps: 999_424
      n_steps: 128
      n_epochs: 17
      gae_lambda: 0.916
      learning_rate: lin_5.6e-4
      objective_kwargs: {kl_coef: 1.3}
    adaptive_kl:
      n_timesteps: 999_936
      n_steps: 32
      n_epochs: 11
      gae_lambda: 0.88
      learning_rate: lin_2.5e-3
      objective_kwargs: {desired_kl: 0.012}

BipedalWalker-v3:
  policy: MlpPolicy
  n_timesteps: 5_000_000
  normalize: true
  n_envs: 32
  gamma: 0.999
  clip_range: 0.18

BipedalWalkerHardcore-v3:
  policy: MlpPolicy
  n_timesteps: 100_000_000
  normalize: true
  n_envs: 16
  learning_rate: lin_2.5e-4
  clip_range: lin_0.2
  ent_coef: 0.001

# SB3's wrappers stand in for the Zoo's own.
CarRacing-v3:
  n_timesteps: 4_000_000
  policy: CnnPolicy
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.MaxAndSkipEnv: {skip: 2}
    - stable_baselines3.common.atari_wrappers.WarpFrame: {width: 64, height: 64}
  frame_stack: 2
  normalize: {norm_obs: false}
  n_envs: 8
  n_steps: 512
  batch_size: 128
  learning_rate: lin_1e-4
  use_sde: true
  sde_sample_freq: 4
  policy_kwargs: "dict(log_std_init=-2, ortho_init=False, activation_fn=nn.GELU, net_arch=[256])"

# ---- MuJoCo. The Zoo's values are for earlier versions of these tasks.

Pusher-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: 1_000_000
  normalize: true

# Not the Zoo's, which are SB3's defaults: under those, both KL objectives collapse on this task.
Ant-v5:
  <<: *mujoco
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_1e-4
  target_kl: 0.05  # a KL penalty does not bound single ratios, and this estimate sees them grow
  policy_kwargs: {log_std_init: -1}  # with more noise, the cost of control makes falling over pay

InvertedPendulum-v5:
  <<: *mujoco
  n_timesteps: 200_000  # with SB3's defaults, which solve it in that time
InvertedDoublePendulum-v5: *mujoco  # SB3's defaults

Reacher-v5:
  <<: *mujoco
  n_steps: 512
  batch_size: 32
  n_epochs: 5
  gamma: 0.9
  gae_lambda: 1.0
  learning_rate: 1.04019e-4
  clip_range: 0.3
  vf_coef: 0.950368
  max_grad_norm: 0.9

Swimmer-v5:
  <<: *mujoco
  n_envs: 4
  n_steps: 1024
  batch_size: 256
  gamma: 0.9999
  gae_lambda: 0.98
  learning_rate: 6.0e-4

# The next three are not the Zoo's, but from our own studies.
HalfCheetah-v5:
  <<: &locomotion
    <<: *mujoco
    n_timesteps: 999_424
    n_envs: 4
    n_steps: 512
    batch_size: 128
    learning_rate: lin_3e-4
    recompute_advantage: gae
    policy_kwargs: {net_arch: [128, 128], log_std_init: -1}
  objective: adaptive_kl
  by_objective:
    adaptive_kl:
      n_steps: 1024
      batch_size: 256
      gamma: 0.995
      gae_lambda: 0.936
      learning_rate: lin_7.3e-4
      policy_kwargs: {log_std_init: -0.68}
      objective_kwargs: {desired_kl: 0.03}

Hopper-v5:
  <<: *locomotion
  n_epochs: 5
  gamma: 0.995
  gae_lambda: 0.97
  learning_rate: lin_3.6e-4
  clip_range: 0.23
  policy_kwargs: {net_arch: [128, 128], activation_fn: nn.ReLU, log_std_init: -0.02}

Walker2d-v5:
  <<: *locomotion
  batch_size: 256
  n_epochs: 6
  gamma: 0.991
  gae_lambda: 0.948
  learning_rate: lin_6.2e-4
  clip_range: 0.21
  policy_kwargs: {net_arch: [128, 128], activation_fn: nn.ReLU, log_std_init: -0.96}

Humanoid-v5:
  <<: &wide_mujoco
    <<: *mujoco
    n_steps: 512
    policy_kwargs: "dict(log_std_init=-2, ortho_init=False, activation_fn=nn.ReLU, net_arch=[256, 256])"
  n_timesteps: 10_000_000
  batch_size: 256
  n_epochs: 5
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: 3.56987e-5
  clip_range: 0.3
  ent_coef: 2.38306e-3
  vf_coef: 0.431892
  max_grad_norm: 2

HumanoidStandup-v5:
  <<: *wide_mujoco
  n_timesteps: 10_000_000
  batch_size: 32
  n_epochs: 20
  gae_lambda: 0.9
  learning_rate: 2.55673e-5
  clip_range: 0.3
  ent_coef: 3.62109e-6
  vf_coef: 0.430793
  max_grad_norm: 0.7

# ---- Atari

# The wrapper skips frames, so the emulator must not: the ALE/...-v5 ids would otherwise skip 16 in all.
atari:
  n_timesteps: 10_000_000
  policy: CnnPolicy
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01
