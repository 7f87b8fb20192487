"""The rollout loop, with Stable-Baselines3's order of events and its ``locals`` for callbacks."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.engines.interface import Collector, Engine, Outputs
from sb3_ppo_variants.envs.masks import MaskChecker, require_masks
from sb3_ppo_variants.errors import NonFiniteError
from sb3_ppo_variants.training.callbacks import is_watching
from sb3_ppo_variants.training.finite import check_batch, check_step


class RolloutModel(Protocol):
    policy: ActorCriticPolicy
    action_space: spaces.Space
    device: th.device
    gamma: float
    use_sde: bool
    sde_sample_freq: int
    use_masking: bool
    num_timesteps: int
    _last_obs: Any
    _last_episode_starts: Any
    _last_lstm_states: Any  # None without an LSTM

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None: ...

    def _current_engine(self, buffer: RolloutBuffer) -> Engine: ...


def collect_rollout(
    model: RolloutModel, env: VecEnv, callback: BaseCallback, buffer: RolloutBuffer, n_rollout_steps: int
) -> bool:
    """Fill the buffer. False means that a callback asked to stop."""
    if model.use_masking:
        require_masks(env)
    model.policy.set_training_mode(False)
    buffer.reset()
    _keep_fractions(buffer, model._last_obs)
    if model.use_sde:
        model.policy.reset_noise(env.num_envs)
    callback.on_rollout_start()

    watched = is_watching(callback)
    shown = {"self": model, "env": env, "callback": callback, "rollout_buffer": buffer}
    shown["n_rollout_steps"] = n_rollout_steps
    n_envs, to_env_actions = env.num_envs, _action_converter(model)
    discrete = isinstance(model.action_space, spaces.Discrete)
    mask_checker = MaskChecker(model.action_space) if model.use_masking else None
    carried: dict[str, Any] = {}  # what the policy takes beside the observation, and the buffer keeps
    if hasattr(buffer, "action_masks"):
        shown.update(use_masking=model.use_masking, action_masks=None)

    with model._current_engine(buffer).collecting(buffer, watched) as collector:
        for n_steps in range(n_rollout_steps):
            if model.use_sde and model.sde_sample_freq > 0 and n_steps % model.sde_sample_freq == 0:
                model.policy.reset_noise(n_envs)
            obs, episode_starts = model._last_obs, model._last_episode_starts
            if mask_checker:
                carried["action_masks"] = shown["action_masks"] = mask_checker.read(env)
            if model._last_lstm_states is not None:
                carried["lstm_states"] = model._last_lstm_states
            try:
                actions, values, log_probs, states = collector.act(obs, episode_starts, **carried)
            except FloatingPointError as error:
                detail = "no action can be drawn; the weights or the observations are too large"
                raise NonFiniteError("policy output", model.num_timesteps, detail) from error
            clipped_actions = to_env_actions(actions)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            model.num_timesteps += n_envs
            if rewards.dtype.kind != "f":
                rewards = rewards.astype(np.float32)  # integers would truncate the bootstrap

            if watched or n_steps == n_rollout_steps - 1:
                shown.update(
                    n_steps=n_steps,
                    obs_tensor=obs_as_tensor(obs, model.device),
                    actions=actions,
                    clipped_actions=clipped_actions,
                    values=_as_tensor(values),
                    log_probs=_as_tensor(log_probs),
                    new_obs=new_obs,
                    rewards=rewards,
                    dones=dones,
                    infos=infos,
                )
                if states is not None:
                    starts = th.tensor(episode_starts, dtype=th.float32, device=model.device)
                    shown.update(lstm_states=states, episode_starts=starts)
                callback.update_locals(shown)
            # A watching callback may repair a step in place. The others should not evaluate or save a bad one.
            if not watched:
                check_step(new_obs, rewards, model.num_timesteps)
            go_on = callback.on_step()
            if watched:
                check_step(new_obs, rewards, model.num_timesteps)
                collector.follow_edits()
                shown.update(idx=n_envs - 1, done=dones[-1])
            if not go_on:
                # The env has moved on, so a later `learn` must start from here.
                model._last_obs, model._last_episode_starts, model._last_lstm_states = new_obs, dones, states
                return False

            model._update_info_buffer(infos, dones)
            for index in dones.nonzero()[0].tolist():
                _bootstrap_timeout(model, collector, infos[index], rewards, index, states, shown if watched else None)
            if discrete:
                actions = actions.reshape(-1, 1)
            collector.store(obs, actions, rewards, episode_starts, values, log_probs, **carried)
            model._last_obs, model._last_episode_starts, model._last_lstm_states = new_obs, dones, states

        last_values = collector.values(model._last_obs, dones, states)
        collector.compute_advantages(last_values, dones)

    shown.update(n_steps=n_rollout_steps, actions=actions, values=last_values)
    callback.update_locals(shown)
    callback.on_rollout_end()
    return True


def _bootstrap_timeout(
    model: RolloutModel,
    collector: Collector,
    info: dict[str, Any],
    rewards: np.ndarray,
    index: int,
    lstm_states: Any,
    shown: dict[str, Any] | None,
) -> None:
    """An episode cut short by a time limit would have gone on: add the value of its final state to the reward."""
    final = info.get("terminal_observation")
    if final is None or not info.get("TimeLimit.truncated", False):
        return
    batch = (
        {key: np.asarray(x)[None] for key, x in final.items()} if isinstance(final, dict) else np.asarray(final)[None]
    )
    check_batch("observation", batch, model.num_timesteps, first_env=index)
    value = collector.terminal_value(final, index, lstm_states)
    rewards[index] += model.gamma * value
    if shown is not None:
        terminal_obs = model.policy.obs_to_tensor(final)[0]
        shown.update(terminal_obs=terminal_obs, terminal_value=th.tensor([value], device=model.device))


def _as_tensor(outputs: Outputs) -> th.Tensor:
    """Shares memory, so that a callback's edits reach the buffer. ``th.as_tensor`` takes twice as long."""
    return th.from_numpy(outputs) if isinstance(outputs, np.ndarray) else outputs


def _action_converter(model: RolloutModel) -> Callable[[np.ndarray], np.ndarray]:
    """From the samples that the buffer keeps to the actions that the env takes."""
    space = model.action_space
    if not isinstance(space, spaces.Box):
        return lambda actions: actions
    if model.policy.squash_output:
        return model.policy.unscale_action
    low, high = space.low[None], space.high[None]
    return lambda actions: np.minimum(np.maximum(actions, low), high)  # a third of np.clip's cost


def _keep_fractions(buffer: RolloutBuffer, observations: Any) -> None:
    """SB3's buffers use the spaces' dtypes, so an integer Box would truncate samples and normalised observations."""

    def widened(stored: Any, incoming: Any) -> Any:
        if isinstance(stored, dict) and isinstance(incoming, dict):
            return {key: widened(array, incoming.get(key)) for key, array in stored.items()}
        if isinstance(stored, np.ndarray) and isinstance(incoming, np.ndarray):
            truncates = stored.dtype.kind != "f" and incoming.dtype.kind == "f"
            return stored.astype(np.float32) if truncates else stored
        return stored

    buffer.observations = widened(buffer.observations, observations)
    if isinstance(buffer.action_space, spaces.Box):
        buffer.actions = widened(buffer.actions, np.empty(0, np.float32))
