"""A recognised policy and its observations, as the tables and arrays that the kernels take."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused import support
from sb3_ppo_variants.engines.fused.blas import small_product
from sb3_ppo_variants.engines.fused.kernels import passes
from sb3_ppo_variants.engines.fused.storage import FlatStorage, WeightsInPlace
from sb3_ppo_variants.engines.interface import Observations
from sb3_ppo_variants.envs.observations import take_rows
from sb3_ppo_variants.policies.bounded import BoundedMean

# Rows that a pass takes at once: few keep a narrow network's activations in the cache, and many suit a wide one.
_NARROW_CHUNK, _WIDE_CHUNK, _NARROW_LAYER = 128, 1024, 2**16
# One-hot and image features can be far larger than their observations, so only this many are made at a time.
MAX_FEATURES = 2**22

Encode = Callable[[Any, int], np.ndarray]  # of a batch and its length


class FusedMlp:
    """Serves while the policy's structure stays as it is.

    :param storage: ``WeightsInPlace`` serves only to act
    :param max_rows: The largest batch that is expected
    """

    def __init__(self, policy: ActorCriticPolicy, storage: FlatStorage | WeightsInPlace, max_rows: int) -> None:
        self.policy, self.storage = policy, storage
        self.encoder = Encoder(policy)
        self.encode = self.encoder.encode
        self._offsets = dict(zip(map(id, storage.parameters), storage.offsets, strict=True))
        self._work_width = 0
        actor, critic = support.networks(policy).values()
        self.actor = self._tabulate(actor, at.TANH if isinstance(policy, BoundedMean) else at.IDENTITY)
        self.critic = self._tabulate(critic, at.IDENTITY)
        self._largest = storage.largest_size
        self._chunk = min(max_rows, _NARROW_CHUNK if self._largest <= _NARROW_LAYER else _WIDE_CHUNK)
        self.work = self.new_work()

        self.distribution, self.group_sizes = support.action_head(policy)
        self.uses_sde = getattr(policy, "use_sde", False)
        log_std_offset = self._offsets[id(policy.log_std)] if self.distribution == at.GAUSSIAN else 0
        sde = (policy.log_std.shape[1], policy.action_dist.use_expln) if self.uses_sde else (0, 0)  # type: ignore[attr-defined]
        self.head = np.array([self.distribution, log_std_offset, *sde, *self.group_sizes], np.int64)
        #: The leading arguments of the actor's passes.
        self.arrays = (self.actor, self.head, storage.weights, self.work)

    def new_work(self) -> np.ndarray:
        width = self._work_width + at.padded(-(-at.padded(self._largest) // self._chunk))
        return at.aligned_zeros(self._chunk * width).reshape(self._chunk, width)

    def values(self, features: np.ndarray, group: int = 0) -> np.ndarray:
        """:param group: Round as if this many rows came at a time"""
        values = np.empty((len(features), 1), np.float32)
        passes.outputs(self.critic, self.storage.weights, self.work, features, group or len(features), values)
        return values

    def all_values(self, observations: Any, n_rows: int, group: int = 0) -> np.ndarray:
        blocks = self.in_blocks(observations, n_rows, group or 1)
        return np.concatenate([self.values(features, group) for _, features in blocks]).ravel()

    def in_blocks(self, observations: Any, n_rows: int, multiple: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
        size = multiple * max(1, MAX_FEATURES // (self.encoder.width * multiple))
        for start in range(0, n_rows, size):
            rows = slice(start, min(start + size, n_rows))
            yield rows, self.encode(take_rows(observations, rows), rows.stop - start)

    def _tabulate(self, modules: list, last_activation: int) -> np.ndarray:
        activations = [support.ACTIVATIONS[type(module)](module) for module in modules[1::2]]
        table = []
        # The two networks take turns in the same work space, which keeps it in the cache.
        work_offset = 0
        for linear, activation in zip(modules[::2], [*activations, (last_activation, 0.0)], strict=True):
            n_outputs, n_inputs = linear.weight.shape
            offsets = self._offsets[id(linear.weight)], self._offsets[id(linear.bias)]
            table.append([n_inputs, n_outputs, *offsets, *activation, work_offset, small_product()])
            work_offset += 2 * at.padded(n_outputs)
        self._work_width = max(self._work_width, work_offset)
        return np.array(table, np.float64)


class FusedCritic:
    """Values and advantages, for a rollout or an update."""

    def __init__(self, mlp: FusedMlp) -> None:
        self._mlp = mlp

    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: None) -> th.Tensor:
        return th.from_numpy(self._mlp.values(self._mlp.encode(observations, len(episode_starts))))

    def terminal_value(self, observation: Observations, env: int, lstm_states: None) -> float:
        return self._mlp.values(self._mlp.encode(observation, 1)).item()

    def compute_advantages(self, buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
        # A callback may have replaced any of these, and the kernel checks neither types nor bounds.
        steps = (buffer.buffer_size, buffer.n_envs)
        rewards, values, starts = (floats(x, steps) for x in (buffer.rewards, buffer.values, buffer.episode_starts))
        end_values, end_dones = (floats(x, steps[1:]) for x in (last_values.numpy(), dones))
        gamma, gae_lambda = float(buffer.gamma), float(buffer.gae_lambda)
        buffer.advantages = np.empty(steps, np.float32)
        passes.advantages(rewards, values, starts, end_values, end_dones, gamma, gae_lambda, buffer.advantages)
        buffer.returns = buffer.advantages + buffer.values


class Encoder:
    """Makes of observations the float32 rows that SB3's preprocessing and ``FlattenExtractor`` would make."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        space = policy.observation_space
        self.width = int(get_flattened_obs_dim(space))
        #: Whether the features are the observation's own numbers.
        self.is_plain = False
        if isinstance(space, spaces.Dict):
            self._parts = {key: _encoder_for(space[key], policy) for key in policy.features_extractor.extractors}  # type: ignore[union-attr]
            self.encode: Encode = self._joined
        else:
            self.encode = _encoder_for(space, policy)
            self.is_plain = isinstance(space, spaces.Box) and not _is_scaled(space, policy)

    def _joined(self, observations: Any, n_rows: int) -> np.ndarray:
        return np.concatenate([encode(observations[key], n_rows) for key, encode in self._parts.items()], axis=1)


def _is_scaled(space: spaces.Space, policy: ActorCriticPolicy) -> bool:
    return policy.normalize_images and is_image_space(space)


def _encoder_for(space: spaces.Space, policy: ActorCriticPolicy) -> Encode:
    """Its result is always a copy: an env's array may be read-only or strided. Reshapes guard the kernels' bounds."""
    width = int(get_flattened_obs_dim(space))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        return partial(_one_hot, sizes.view(np.uint64), np.cumsum(sizes) - sizes, width)
    if _is_scaled(space, policy):
        return lambda images, n_rows: np.divide(images, 255, dtype=np.float32, order="C").reshape(n_rows, width)
    return lambda observations, n_rows: floats(observations, (n_rows, width))


def _one_hot(sizes: np.ndarray, starts: np.ndarray, width: int, observations: Any, n_rows: int) -> np.ndarray:
    indices = np.asarray(observations, np.int64).reshape(n_rows, len(sizes))
    if np.count_nonzero(indices.view(np.uint64) >= sizes):  # a negative index reads as a huge one
        check_indices("observation", indices, sizes)
    features = np.zeros((n_rows, width), np.float32)
    places = indices + starts
    if n_rows > 1:
        places += np.arange(0, n_rows * width, width)[:, None]
    features.put(places, 1)  # quicker than indexing by rows and columns
    return features


def floats(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.array(array, np.float32, order="C").reshape(shape)


def check_indices(what: str, indices: np.ndarray, sizes: Any) -> None:
    valid = (indices >= 0) & (indices < sizes)
    if np.count_nonzero(valid) < valid.size:
        row = indices[~valid.all(axis=1)][0]
        raise ValueError(f"The discrete {what} {row} is outside its space, which counts from 0 and has sizes {sizes}")
