"""What the speed benchmarks train. It imports no torch, which RLtools cannot share a process with."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np


@dataclass
class Workload:
    """
    :param settings: Config keys, which are SB3's arguments or the Zoo's keys
    :param ours: Further keys for our side alone
    :param contenders: Those beside ours under the clip objective
    :param watched: Whether a callback reads the locals
    :param slow_reset: Leave the first reset out of the timing, since it loads the game
    """

    env_id: str
    timesteps: int
    settings: dict[str, Any] = field(default_factory=dict)
    ours: dict[str, Any] = field(default_factory=dict)
    contenders: tuple[str, ...] = ("sb3",)
    watched: bool = False
    slow_reset: bool = False


class DictCartPole(gym.ObservationWrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))
        pair = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = gym.spaces.Dict(cart=pair, pole=pair, side=gym.spaces.Discrete(2))

    def observation(self, observation: np.ndarray) -> dict[str, Any]:
        return {"cart": observation[:2], "pole": observation[2:], "side": int(observation[0] > 0)}


class MaskedCartPole(gym.Wrapper):
    """No pushing outwards near the edges."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))

    def action_masks(self) -> list[bool]:
        return [(x := self.unwrapped.state[0]) > -2, x < 2]


gym.register("DictCartPole-v0", lambda: DictCartPole())
gym.register("MaskedCartPole-v0", lambda: MaskedCartPole())
gym.register(
    "InvalidActions-v0", "sb3_contrib.common.envs:InvalidActionEnvDiscrete", kwargs={"dim": 80, "n_invalid_actions": 60}
)


def batched(n_envs: int, n_steps: int, batch_size: int, n_epochs: int = 4) -> dict[str, Any]:
    return {"n_envs": n_envs, "n_steps": n_steps, "batch_size": batch_size, "n_epochs": n_epochs}


WIDE = {"normalize": True, "n_steps": 512, "n_epochs": 20, "policy_kwargs": {"net_arch": [256, 256]}}
ATARI = {"policy": "CnnPolicy", "env_wrapper": "stable_baselines3.common.atari_wrappers.AtariWrapper", "frame_stack": 4}
LSTM = {"policy": "MlpLstmPolicy"}
OWN_EXTRACTOR = {"policy_kwargs": {"features_extractor_class": "extractors.Projection"}}
WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 8192, contenders=("adaptive_kl", "sb3", "sbx")),
    "pendulum": Workload("Pendulum-v1", 40_960, contenders=("rltools",)),
    "pendulum_64_envs": Workload(
        "Pendulum-v1", 81_920, batched(64, 128, 2048), {"vec_env": "envpool"}, ("sb3", "rltools", "rejax")
    ),
    "halfcheetah": Workload("HalfCheetah-v5", 8192, {"normalize": True}, contenders=("adaptive_kl", "sb3")),
    "halfcheetah_256": Workload("HalfCheetah-v5", 3072, WIDE, contenders=("sb3", "sbx")),
    "pendulum_gsde": Workload(
        "Pendulum-v1", 8192, {"n_envs": 4, "n_steps": 1024, "use_sde": True, "sde_sample_freq": 4}
    ),
    "dict": Workload("DictCartPole-v0", 4096, {"policy": "MultiInputPolicy"}),
    "pong": Workload("PongNoFrameskip-v4", 1024, ATARI | batched(8, 128, 256), slow_reset=True),
    "cartpole_callback": Workload("CartPole-v1", 4096, watched=True),
    "cartpole_8_envs": Workload("CartPole-v1", 8192, batched(8, 32, 256, 20)),
    "network_1024": Workload("CartPole-v1", 256, {"n_steps": 256, "policy_kwargs": {"net_arch": [1024, 1024]}}),
    "envs_1024": Workload("CartPole-v1", 32_768, batched(1024, 16, 4096)),
    "rollouts_of_8": Workload("CartPole-v1", 512, {"n_steps": 8, "batch_size": 8}),
    "custom_extractor": Workload("CartPole-v1", 2048, OWN_EXTRACTOR),
    "subproc": Workload("CartPole-v1", 2048, {"vec_env": "subproc", "n_envs": 2, "n_steps": 1024}),
    "masked_contrib_env": Workload("InvalidActions-v0", 2048, ours={"algo": "ppo_variant_mask"}),
    "masked_cartpole": Workload("MaskedCartPole-v0", 2048, ours={"algo": "ppo_variant_mask"}),
    "recurrent": Workload("CartPole-v1", 256, LSTM),
    "recurrent_8_envs": Workload(
        "CartPole-v1", 1024, LSTM | batched(8, 128, 256, 10) | {"policy_kwargs": {"lstm_hidden_size": 64}}
    ),
    # Ours alone: ten times the envs, the rollout or the batch of the first.
    "scale": Workload("CartPole-v1", 102_400, batched(16, 640, 256), contenders=()),
    "scale_envs": Workload("CartPole-v1", 102_400, batched(160, 640, 256), contenders=()),
    "scale_steps": Workload("CartPole-v1", 102_400, batched(16, 6400, 256), contenders=()),
    "scale_batch": Workload("CartPole-v1", 102_400, batched(16, 640, 2560), contenders=()),
}
