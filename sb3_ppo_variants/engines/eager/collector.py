"""Acting with the policy's own ``forward``, and storing with the buffer's own ``add``."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.eager.distributions import Unvalidated, describe, inner_distribution
from sb3_ppo_variants.engines.eager.minibatches import to_device
from sb3_ppo_variants.engines.eager.sequences import can_step_by_cells, processing_with, step_by_cells
from sb3_ppo_variants.engines.interface import Observations, Outputs
from sb3_ppo_variants.engines.stock import customisation


class TorchCollector:
    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, watched: bool) -> None:
        self._policy: Any = policy
        self._by_cells = buffers.is_recurrent(buffer) and can_step_by_cells(policy)
        self._buffer = buffer
        self._device = policy.device
        # Callbacks and other buffers expect tensors on the policy's device.
        self._as_arrays = not watched and customisation(buffer, buffers.flat_classes()) is None
        self._on_cuda = self._device.type == "cuda"
        # On CUDA, a discrete draw from NaNs kills the context and the weights with it: there the checks must stay.
        keep_checks = self._on_cuda and not isinstance(policy.action_space, spaces.Box)
        self._validation: AbstractContextManager[None] = nullcontext() if keep_checks else Unvalidated()
        self.store: Callable[..., None] = MethodType(buffers.add, buffer) if self._as_arrays else buffer.add

    def act(
        self, observations: Observations, episode_starts: np.ndarray, action_masks: Any = None, lstm_states: Any = None
    ) -> tuple[np.ndarray, Outputs, Outputs, Any]:
        tensors = to_device(observations, self._device)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        memory = () if lstm_states is None else (lstm_states, self._starts(episode_starts))
        stepping = processing_with(self._policy, step_by_cells) if self._by_cells else nullcontext()
        with th.no_grad(), self._validation, stepping:
            try:
                actions, values, log_probs, *next_states = self._policy(tensors, *memory, **masks)
            except (RuntimeError, ValueError) as error:
                if self._distribution_has_nans(tensors, memory):
                    raise FloatingPointError from error
                raise
        if self._as_arrays and self._on_cuda:
            # The blocking copy of the actions waits for these too, so a step has one host sync.
            values, log_probs = values.to("cpu", non_blocking=True), log_probs.to("cpu", non_blocking=True)
        actions = actions.cpu().numpy()
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise FloatingPointError
        if self._as_arrays:
            values, log_probs = values.cpu().numpy(), log_probs.cpu().numpy()
        return actions, values, log_probs, next_states[0] if memory else None

    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: Any) -> th.Tensor:
        memory = () if lstm_states is None else (lstm_states.vf, self._starts(episode_starts))
        with th.no_grad():
            return self._policy.predict_values(to_device(observations, self._device), *memory)

    def terminal_value(self, observation: Observations, env: int, lstm_states: Any) -> float:
        memory: tuple[Any, ...] = ()
        if lstm_states is not None:
            memory = tuple(part[:, env : env + 1].contiguous() for part in lstm_states.vf), self._starts(np.zeros(1))
        with th.no_grad():
            return self._policy.predict_values(self._policy.obs_to_tensor(observation)[0], *memory).item()

    def follow_edits(self) -> None:
        """The policy's own weights are used, so there is nothing to take up."""

    def compute_advantages(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        self._buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)

    def _starts(self, episode_starts: np.ndarray) -> th.Tensor:
        return to_device(episode_starts.astype(np.float32), self._device)

    def _distribution_has_nans(self, observations: PyTorchObs, memory: tuple[Any, ...]) -> bool:
        try:
            with Unvalidated():
                if memory:
                    holder, _ = self._policy.get_distribution(observations, memory[0].pi, memory[1])
                else:
                    holder = self._policy.get_distribution(observations)
                parameters = describe(inner_distribution(holder))
        except Exception:
            return False  # the policy fails for another reason, which the first error tells
        return any(isinstance(tensor, th.Tensor) and bool(tensor.isnan().any()) for tensor in parameters)
