"""An agent as one torch module that can be traced."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage
from torch import nn

from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.engines.eager.sequences import can_step_by_cells, is_recurrent_policy, processing_with
from sb3_ppo_variants.envs.masks import group_sizes
from sb3_ppo_variants.errors import ConfigError

PLAIN = "observation"  # the input's name where the space is not a Dict


class ExportGraph(nn.Module):
    """What ``Agent.predict`` does, in torch. Frame stacks and LSTM state go in and come out, and start as zeros."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy: Any = agent.policy.eval()
        self.parts = _parts(agent.observation_space)
        self.wrappers: list[Any] = []
        env = agent.wrappers_for(1)
        while isinstance(env, VecEnvWrapper):
            self.wrappers.insert(0, env)
            env = env.venv
        self._masked = agent.use_masking
        self._states: dict[str, np.ndarray] = {}
        for wrapper in self.wrappers:
            if isinstance(wrapper, VecFrameStack):
                for key, space in _parts(wrapper.observation_space).items():
                    self._states[self._stack_name(wrapper, key)] = np.zeros(space.shape, space.dtype)
        if self._is_recurrent():
            shape = (self.policy.lstm_actor.num_layers, self.policy.lstm_actor.hidden_size)
            self._states |= dict.fromkeys(("lstm_hidden", "lstm_cell"), np.zeros(shape, np.float32))
        self.outputs = ["action", *(f"next_{name}" for name in self._states)]
        self._inputs = [*self.parts, *["action_masks"] * self._masked, *self._states]
        if clashes := {name for name in self.parts if [*self._inputs, *self.outputs].count(name) > 1}:
            raise ConfigError(
                f"The observation keys {sorted(clashes)} are also names of the export's inputs or outputs"
            )

    def example(self, rows: int) -> dict[str, np.ndarray]:
        example = {}
        for name, space in self.parts.items():
            space.seed(rows)
            example[name] = np.array([space.sample() for _ in range(rows)], space.dtype)
        if self._masked:
            example["action_masks"] = np.ones((rows, sum(group_sizes(self.policy.action_space))), bool)
        return example | {name: np.stack([state] * rows) for name, state in self._states.items()}

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        inputs = dict(zip(self._inputs, tensors, strict=True))
        parts = {key: self._preprocess(key, inputs) for key in self.parts}
        observation = parts if isinstance(self.policy.observation_space, spaces.Dict) else parts[PLAIN]
        masks = {"action_masks": inputs["action_masks"]} if self._masked else {}
        if self._is_recurrent():
            state = tuple(inputs[name].transpose(0, 1) for name in ("lstm_hidden", "lstm_cell"))
            with processing_with(self.policy, _lstm_step) if can_step_by_cells(self.policy) else nullcontext():
                distribution, state = self.policy.get_distribution(observation, state, 0 * state[0][0, :, 0], **masks)
            action = distribution.mode()
            inputs["lstm_hidden"], inputs["lstm_cell"] = (part.transpose(0, 1) for part in state)
        else:
            action = self.policy._predict(observation, deterministic=True, **masks)
        return self._to_env(action), *(inputs[name] for name in self._states)

    def _preprocess(self, key: str, inputs: dict[str, th.Tensor]) -> th.Tensor:
        x = inputs[key]
        for wrapper in self.wrappers:
            if isinstance(wrapper, VecNormalize):
                moments = _for_key(wrapper.obs_rms, key) if wrapper.norm_obs else None
                if moments is not None:
                    mean, std = th.tensor(moments.mean), th.tensor(np.sqrt(moments.var + wrapper.epsilon))
                    # In float64, as in SB3. Clipping after rounding gives the same, and every runtime has it.
                    x = ((x.double() - mean) / std).float().clamp(-wrapper.clip_obs, wrapper.clip_obs)
            elif isinstance(wrapper, VecFrameStack):
                stack = _for_key(getattr(wrapper.stacked_obs, "sub_stacked_observations", wrapper.stacked_obs), key)
                name, axis = self._stack_name(wrapper, key), stack.stack_dimension
                size = stack.stacked_shape[stack.repeat_axis]
                frame = size // stack.n_stack
                x = inputs[name] = th.cat(
                    [inputs[name].narrow(axis, frame, size - frame), x.to(inputs[name].dtype)], axis
                )
            elif isinstance(wrapper, VecTransposeImage) and not wrapper.skip:
                x = x.permute(0, 3, 1, 2) if is_image_space(_parts(wrapper.venv.observation_space)[key]) else x
        # An RL Zoo run does not record its transposition, which SB3's predict makes by itself.
        return x if tuple(x.shape[1:]) == _parts(self.policy.observation_space)[key].shape else x.permute(0, 3, 1, 2)

    def _to_env(self, action: th.Tensor) -> th.Tensor:
        space = self.policy.action_space
        action = action.reshape(-1, *space.shape)
        if not isinstance(space, spaces.Box):
            return action.long()
        low, high = th.tensor(space.low).float(), th.tensor(space.high).float()
        return low + 0.5 * (action + 1) * (high - low) if self.policy.squash_output else action.max(low).min(high)

    def _stack_name(self, wrapper: Any, key: str) -> str:
        earlier = sum(isinstance(other, VecFrameStack) for other in self.wrappers[: self.wrappers.index(wrapper)])
        return f"{key}_frames{earlier or ''}"

    def _is_recurrent(self) -> bool:
        return is_recurrent_policy(self.policy)


def _lstm_step(features: th.Tensor, state: Any, _: Any, lstm: nn.LSTM) -> tuple[th.Tensor, Any]:
    """One step with no branch on episode starts, which a trace would freeze."""
    outputs, state = lstm(features[None], state)
    return outputs[0], state


def _parts(space: spaces.Space) -> dict[str, Any]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {PLAIN: space}


def _for_key(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else value
