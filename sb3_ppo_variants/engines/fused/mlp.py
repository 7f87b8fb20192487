"""A recognised policy, as the tables and arrays that the kernels take."""

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused import support
from sb3_ppo_variants.engines.fused.features import Encoder
from sb3_ppo_variants.engines.fused.kernels import passes
from sb3_ppo_variants.engines.fused.storage import FlatStorage


class FusedMlp:
    """Serves one rollout or update, for batches of up to ``max_rows``."""

    def __init__(self, policy: ActorCriticPolicy, storage: FlatStorage, max_rows: int) -> None:
        self.storage = storage
        self.encode = Encoder(policy)
        self._offsets = dict(zip(map(id, storage.parameters), storage.offsets, strict=True))
        self._work_width = 0
        self.actor, self.critic = (self._tabulate(modules) for modules in support.networks(policy).values())
        self.work = at.aligned_zeros(self._work_width * max_rows)

        self.distribution, self.group_sizes = support.action_head(policy)
        has_log_std = self.distribution == at.GAUSSIAN
        log_std_offset = self._offsets[id(policy.log_std)] if has_log_std else 0
        self.log_std = storage.weights[log_std_offset : log_std_offset + has_log_std * len(self.group_sizes)]
        self.head = np.array([self.distribution, log_std_offset, *self.group_sizes], np.int64)
        #: The leading arguments of a pass.
        self.arrays = (self.actor, self.critic, self.head, storage.weights, self.work)

    def values(self, features: np.ndarray) -> np.ndarray:
        return passes.outputs(self.critic, self.storage.weights, self.work, features).copy()

    def distribution_parameters(self, features: np.ndarray, masks: np.ndarray) -> np.ndarray:
        parameters = passes.outputs(self.actor, self.storage.weights, self.work, features).copy()
        passes.to_parameters(self.head, parameters, masks)
        return parameters

    def _tabulate(self, modules: list) -> np.ndarray:
        activations = [support.ACTIVATIONS[type(module)](module) for module in modules[1::2]]
        table = []
        # The two networks take turns in the same work space, which keeps it in the cache.
        work_offset = 0
        for linear, activation in zip(modules[::2], [*activations, (at.IDENTITY, 0.0)], strict=True):
            n_outputs, n_inputs = linear.weight.shape
            offsets = self._offsets[id(linear.weight)], self._offsets[id(linear.bias)]
            table.append([n_inputs, n_outputs, *offsets, *activation, work_offset])
            work_offset += 2 * at.padded(n_outputs)
        self._work_width = max(self._work_width, work_offset)
        return np.array(table, np.float64)
