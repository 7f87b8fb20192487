"""A features extractor of the user's own, which sends a model to the torch engine."""

import gymnasium as gym
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class Projection(BaseFeaturesExtractor):
    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, features_dim=32)
        self.linear = th.nn.Linear(observation_space.shape[0], 32)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(observations).relu()
