"""Models that are held against SB3, sb3-contrib or the other engine, both on the CPU and on CUDA."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ppo_variants import MaskablePPOVariant, MaskableRecurrentPPOVariant, RecurrentPPOVariant
from tests.helpers import (
    ACTION_SPACES,
    IMAGE,
    VECTOR,
    assert_same_training_state,
    collect,
    noise_env,
    small_model,
    update,
)
from tests.memory_envs import masked_env


class HalvedAdvantages(RolloutBuffer):
    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds)
        return samples._replace(advantages=samples.advantages / 2)


WHOLE_RUNS = {
    **{action: (lambda action=action: noise_env(action), {}) for action in ACTION_SPACES},
    "normalised": (lambda: VecNormalize(noise_env("box")), {"learning_rate": LinearSchedule(1e-3, 1e-4, 1)}),
    "gsde": (lambda: noise_env("box"), {"use_sde": True, "sde_sample_freq": 4}),
    "squashed": (
        lambda: noise_env(spaces.Box(0, 5, (2,))),
        {"use_sde": True, "ent_coef": 0.01, "policy_kwargs": {"squash_output": True, "log_std_init": -2}},
    ),
    "cnn": (lambda: noise_env(observation=IMAGE), {"policy": "CnnPolicy", "n_epochs": 1, "learning_rate": 1e-5}),
    "dict": (
        lambda: noise_env(observation=spaces.Dict(a=VECTOR, b=spaces.Discrete(3))),
        {"policy": "MultiInputPolicy"},
    ),
    "buffer": (noise_env, {"rollout_buffer_class": HalvedAdvantages, "normalize_advantage": False}),
    "rmsprop": (noise_env, {"policy_kwargs": {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"eps": 1e-3}}}),
}


MIXED = spaces.Dict(z=VECTOR, a=spaces.Discrete(3), m=spaces.MultiDiscrete([2, 4]), b=spaces.MultiBinary(2))
SDE = {"use_sde": True, "sde_sample_freq": 4, "ent_coef": 0.05}
OTHER_MODELS = {
    "sde": SDE,
    "sde_kl": SDE | {"objective": "fixed_kl"},
    "sde_reverse_kl": SDE | {"objective": "reverse_kl", "policy_kwargs": {"net_arch": []}},
    "sde_one_column": SDE | {"policy_kwargs": {"full_std": False}},
    "sde_expln": SDE | {"objective": "adaptive_kl", "policy_kwargs": {"use_expln": True, "log_std_init": 0.002}},
    "dict": {"policy": "MultiInputPolicy", "objective": "fixed_kl"},
    "tanh_mean": {"policy": "MlpTanhPolicy", "objective": "fixed_kl", "policy_kwargs": {"ortho_init": False}},
    "chunks": SDE | {"n_steps": 150, "batch_size": None, "objective": "fixed_kl"},
    "chunks_plain": {"n_steps": 150, "batch_size": None, "max_grad_norm": None, "ent_coef": 0.05},
    "wide": {"batch_size": 60, "learning_rate": 3e-4, "policy_kwargs": {"net_arch": [250, 203]}},
    "critic": {"critic_learning_rate": 1e-2, "critic_epochs": 5, "target_kl": 0.002},
    "shorter_critic": {"critic_epochs": 1, "fixed_std": 0.5},
    "from_returns": {"recompute_advantage": "returns", "standardize_returns": True, "clip_range_vf": 0.1},
    "from_gae": {"recompute_advantage": "gae", "standardize_returns": True},
    "averaged": {"extensions": "averaged_reference"},
    "averaged_kl": {"extensions": "averaged_reference", "objective": "adaptive_kl"},
    "adaptive_rate": {"extensions": "kl_adaptive_lr", "critic_learning_rate": 1e-3},
}


DISCRETE = ["discrete", "multi_discrete", "multi_binary"]
FORMS = [MaskablePPOVariant, RecurrentPPOVariant, MaskableRecurrentPPOVariant]
MASKED = [MaskablePPOVariant, MaskableRecurrentPPOVariant]
FAST = {"learning_rate": 3e-3, "ent_coef": 0.02}


def build(algorithm, action="discrete", observation=VECTOR, env=None, inputs="Mlp", **kwargs):
    recurrent = "Recurrent" in algorithm.__name__
    env = env or (masked_env if "Maskable" in algorithm.__name__ else noise_env)(action, observation)
    if recurrent:
        kwargs["policy_kwargs"] = {"lstm_hidden_size": 12, **kwargs.get("policy_kwargs", {})}
    policy = kwargs.pop("policy", f"{inputs}{'Lstm' * recurrent}Policy")
    return small_model(env, policy, algorithm, **kwargs)


def check_same_updates(source, target):
    for _ in range(2):
        collect(source)
        target.set_parameters(copy.deepcopy(source.get_parameters()))
        fields = {k: v for k, v in vars(source.rollout_buffer).items() if isinstance(v, np.ndarray | dict | bool)}
        vars(target.rollout_buffer).update(copy.deepcopy(fields))
        target.set_logger(Logger(None, []))
        expected, actual = update(source), update(target)
        assert_same_training_state(target, source)
        assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


class OwnSequences(RecurrentActorCriticPolicy):
    @staticmethod
    def _process_sequence(features, *rest):
        return RecurrentActorCriticPolicy._process_sequence(2 * features, *rest)


RECURRENT_CASES = {
    "discrete": {},
    "box": {"action": "box", "clip_range_vf": 0.1},
    "multi_discrete": {"action": "multi_discrete", "batch_size": None},
    "gsde": {"action": "box", "use_sde": True},
    "two layers": {"policy_kwargs": {"n_lstm_layers": 2}},
    "shared": {"policy_kwargs": {"shared_lstm": True, "enable_critic_lstm": False}},
    "no critic lstm": {"policy_kwargs": {"enable_critic_lstm": False}},
    "dict": {"observation": spaces.Dict(a=VECTOR, b=spaces.Discrete(3)), "inputs": "MultiInput"},
    "own sequences": {"policy": OwnSequences},
}
