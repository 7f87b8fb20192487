"""A recognised policy, as the tables and arrays that the kernels take."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused import structure
from sb3_ppo_variants.engines.fused.blas import small_product
from sb3_ppo_variants.engines.fused.features import Encoder
from sb3_ppo_variants.engines.fused.kernels import passes
from sb3_ppo_variants.envs.observations import take_rows
from sb3_ppo_variants.policies.bounded import BoundedMean

# Rows that a pass takes at once: few keep a narrow network's activations in the cache, and many suit a wide one.
_NARROW_CHUNK, _WIDE_CHUNK, _NARROW_LAYER = 128, 1024, 2**16
# One-hot and image features can be far larger than their observations, so only this many are made at a time.
MAX_FEATURES = 2**22


class FusedMlp:
    """Serves while the policy's structure stays as it is.

    :param storage: A ``FlatStorage``, or only to act, ``WeightsInPlace``
    :param max_rows: The largest batch that is expected
    """

    def __init__(self, policy: ActorCriticPolicy, storage: Any, max_rows: int) -> None:
        self.policy, self.storage = policy, storage
        self.encoder = Encoder(policy)
        self.encode = self.encoder.encode
        self._offsets = dict(zip(map(id, storage.parameters), storage.offsets, strict=True))
        self._work_width = 0
        actor, critic = structure.networks(policy).values()
        self.actor = self._tabulate(actor, at.TANH if isinstance(policy, BoundedMean) else at.IDENTITY)
        self.critic = self._tabulate(critic, at.IDENTITY)
        self._largest = storage.largest_size
        self._chunk = min(max_rows, _NARROW_CHUNK if self._largest <= _NARROW_LAYER else _WIDE_CHUNK)
        self.work = self.new_work()

        self.distribution, self.group_sizes = structure.action_head(policy)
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
        activations = [structure.ACTIVATIONS[type(module)](module) for module in modules[1::2]]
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
