"""Acting with the policy's own ``forward`` and ``predict_values``, and storing with the buffer's own ``add``."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ppo_variants.customisation import customisation
from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.eager.distributions import describe, inner_distribution
from sb3_ppo_variants.engines.eager.evaluation import acting_mode
from sb3_ppo_variants.engines.eager.graphs import WORTH_CAPTURING, Replay, can_capture
from sb3_ppo_variants.engines.eager.minibatches import as_starts, image_layout, to_device
from sb3_ppo_variants.engines.interface import Observations, Outputs
from sb3_ppo_variants.envs.actions import ActionLayout
from sb3_ppo_variants.envs.observations import map_arrays
from sb3_ppo_variants.policies.inspection import Unvalidated
from sb3_ppo_variants.policies.recurrence import LstmStates, can_step_by_cells, processing_with, step_by_cells


class TorchCritic:
    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy: Any = policy
        self._device = policy.device

    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: LstmStates) -> th.Tensor:
        memory = () if lstm_states is None else (lstm_states.vf, as_starts(episode_starts, self._device))
        with acting_mode(self._policy):
            return self._policy.predict_values(to_device(observations, self._device), *memory)

    def terminal_value(self, observation: Observations, env: int, lstm_states: LstmStates) -> float:
        memory: tuple[Any, ...] = ()
        if lstm_states is not None:
            state = tuple(part[:, env : env + 1].contiguous() for part in lstm_states.vf)
            memory = state, as_starts(np.zeros(1), self._device)
        with acting_mode(self._policy):
            return self._policy.predict_values(self._policy.obs_to_tensor(observation)[0], *memory).item()

    def compute_advantages(self, buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
        buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)


class TorchCollector:
    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, watched: bool) -> None:
        self._policy: Any = policy
        self._by_cells = buffers.is_recurrent(buffer) and can_step_by_cells(policy)
        self._buffer = buffer
        self._device, self._actions = policy.device, ActionLayout(policy.action_space)
        # Callbacks and other buffers expect tensors on the policy's device.
        self._as_arrays = not watched and customisation(buffer, buffers.feed_forward_classes()) is None
        self._on_cuda = self._device.type == "cuda"
        # On CUDA, a discrete draw from NaNs kills the context and the weights with it: there the checks must stay.
        keep_checks = self._on_cuda and not self._actions.is_continuous
        self._validation: AbstractContextManager[None] = nullcontext() if keep_checks else Unvalidated()
        self._to_env_actions = self._actions.converter(policy)
        self.critic = TorchCritic(policy)
        self._arrange = image_layout(policy)
        self._graphed = self._as_arrays and buffer.buffer_size >= WORTH_CAPTURING and can_capture(policy)
        self._replay: Replay | None = None

    def act(
        self,
        observations: Observations,
        episode_starts: np.ndarray,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
    ) -> tuple[np.ndarray, LstmStates]:
        if self._graphed:
            return self._act_by_replay(observations), None
        tensors = self._arrange(to_device(observations, self._device))
        masks = {} if action_masks is None else {"action_masks": action_masks}
        memory = () if lstm_states is None else (lstm_states, as_starts(episode_starts, self._device))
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
        self._outputs = actions, values, log_probs
        return self._to_env_actions(actions), next_states[0] if memory else None

    def outputs(self) -> tuple[np.ndarray, Outputs, Outputs]:
        return self._outputs

    def store(
        self,
        observations: Any,
        rewards: np.ndarray,
        episode_starts: np.ndarray,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
    ) -> None:
        if self._as_arrays:
            buffers.add_outputs(self._buffer, *self._outputs)
            buffers.add(self._buffer, observations, rewards, episode_starts, action_masks)
            return
        actions, values, log_probs = self._outputs
        if self._actions.is_index:
            actions = actions.reshape(-1, 1)
        carried = {"action_masks": action_masks, "lstm_states": lstm_states}
        given = {name: value for name, value in carried.items() if value is not None}
        self._buffer.add(observations, actions, rewards, episode_starts, values, log_probs, **given)

    def flush(self) -> None:
        """Each step is stored whole."""

    def reset_noise(self) -> None:
        self._policy.reset_noise(self._buffer.n_envs)

    def follow_edits(self) -> None:
        """The policy's own weights are used, so there is nothing to take up."""

    def _act_by_replay(self, observations: Observations) -> np.ndarray:
        tensors = map_arrays(th.from_numpy, observations)
        self._replay = self._replay or Replay(self._guarded_forward, tensors, self._device)
        table = self._replay(tensors).cpu().numpy()
        if not np.isfinite(table[:, 1:]).all():
            raise FloatingPointError
        actions = table[:, 3:].astype(self._actions.dtype).reshape(-1, *self._actions.shape)
        self._outputs = actions, table[:, :1], table[:, 1]
        return self._to_env_actions(self._outputs[0])

    def _guarded_forward(self, observations: PyTorchObs) -> th.Tensor:
        """Value, log-probability, the sum of the actor's outputs and the action, side by side for one copy."""
        sums = []

        def keep_finite(module: Any, inputs: Any, outputs: th.Tensor) -> th.Tensor:
            sums.append(outputs.sum(1, keepdim=True))
            return outputs.nan_to_num(0.0, 0.0, 0.0)

        with th.no_grad(), Unvalidated(), self._policy.action_net.register_forward_hook(keep_finite):
            actions, values, log_probs = self._policy(self._arrange(observations))
        return th.cat([values, log_probs[:, None], *sums, actions.reshape(len(values), -1)], 1)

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
