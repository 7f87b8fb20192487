"""The rollout loop, with Stable-Baselines3's order of events and its ``locals`` for callbacks."""

from typing import Any, Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.engines.interface import Engine, Outputs
from sb3_ppo_variants.envs.episodes import ended_envs
from sb3_ppo_variants.envs.masks import MaskChecker, require_masks
from sb3_ppo_variants.errors import NonFiniteError
from sb3_ppo_variants.training.callbacks import is_watching
from sb3_ppo_variants.training.finite import check_step
from sb3_ppo_variants.training.returns import ReturnScale, RolloutEnds


class RolloutModel(Protocol):
    policy: ActorCriticPolicy
    action_space: spaces.Space
    device: th.device
    gamma: float
    use_sde: bool
    sde_sample_freq: int
    use_masking: bool
    recompute_advantage: str | None
    num_timesteps: int
    _last_obs: Any
    _last_episode_starts: Any
    _last_lstm_states: Any  # None without an LSTM
    _return_scale: ReturnScale
    _rollout_ends: RolloutEnds | None

    @property
    def _n_ranks(self) -> int: ...

    def _before_acting(self) -> None: ...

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
    model._before_acting()

    watched = is_watching(callback)
    shown = {"self": model, "env": env, "callback": callback, "rollout_buffer": buffer}
    shown["n_rollout_steps"] = n_rollout_steps
    first_shown = 0 if watched else n_rollout_steps - 1
    steps_at_once = env.num_envs * model._n_ranks
    noise_period = model.sde_sample_freq if model.use_sde and model.sde_sample_freq > 0 else 0
    quiet_infos = getattr(env.unwrapped, "reports_only_at_episode_ends", False)
    mask_checker, masks = MaskChecker(model.action_space) if model.use_masking else None, None
    if hasattr(buffer, "action_masks"):
        shown["use_masking"] = model.use_masking
    ends = model._rollout_ends = RolloutEnds(model.gamma, model._return_scale, model.recompute_advantage == "gae")

    with model._current_engine(buffer).collecting(buffer, watched) as collector:
        act, store, step, on_step = collector.act, collector.store, env.step, callback.on_step
        for n_steps in range(n_rollout_steps):
            if noise_period and n_steps % noise_period == 0:
                collector.reset_noise()
            obs, episode_starts, last_states = model._last_obs, model._last_episode_starts, model._last_lstm_states
            if mask_checker:
                masks = mask_checker.read(env)
            try:
                clipped_actions, states = act(obs, episode_starts, masks, last_states)
            except FloatingPointError as error:
                detail = "no action can be drawn; the weights or the observations are too large"
                raise NonFiniteError("policy output", model.num_timesteps, detail) from error

            new_obs, rewards, dones, infos = step(clipped_actions)
            model.num_timesteps += steps_at_once
            if rewards.dtype.kind != "f":
                rewards = rewards.astype(np.float32)  # integers would truncate the bootstrap

            if n_steps >= first_shown:
                actions, values, log_probs = collector.outputs()
                shown.update(
                    n_steps=n_steps,
                    obs_tensor=_as_tensor(obs, model.device),
                    actions=actions,
                    clipped_actions=clipped_actions if isinstance(model.action_space, spaces.Box) else actions,
                    values=_as_tensor(values),
                    log_probs=_as_tensor(log_probs),
                    new_obs=new_obs,
                    rewards=rewards,
                    dones=dones,
                    infos=infos,
                )
                if "use_masking" in shown:
                    shown["action_masks"] = masks
                if states is not None:
                    starts = th.tensor(episode_starts, dtype=th.float32, device=model.device)
                    shown.update(lstm_states=states, episode_starts=starts)
                callback.update_locals(shown)
            # A watching callback may repair a step in place. The others should not evaluate or save a bad one.
            if not watched:
                check_step(new_obs, rewards, model.num_timesteps)
            go_on = on_step()
            if watched:
                check_step(new_obs, rewards, model.num_timesteps)
                collector.follow_edits()
                shown.update(idx=env.num_envs - 1, done=dones[-1])
            # Even after a stop the env has moved on, so a later `learn` must start from here.
            model._last_obs, model._last_episode_starts, model._last_lstm_states = new_obs, dones, states
            if not go_on:
                collector.flush()
                return False

            ended = ended_envs(dones)
            if ended or not (quiet_infos or (len(infos) == 1 and "episode" not in infos[0])):
                model._update_info_buffer(infos, dones)
                for index in ended:
                    timeout = ends.bootstrap(
                        collector.critic, infos[index], n_steps, index, states, model.num_timesteps
                    )
                    if timeout:
                        rewards[index] += model.gamma * timeout.value
                    if timeout and watched:
                        shown["terminal_obs"] = model.policy.obs_to_tensor(timeout.observation)[0]
                        shown["terminal_value"] = th.tensor([timeout.value], device=model.device)
            store(obs, rewards, episode_starts, masks, last_states)

        collector.flush()
        last_values = ends.finish(collector.critic, buffer, model._last_obs, dones, states)

    if isinstance(model.action_space, spaces.Discrete):
        actions = actions.reshape(-1, 1)
    shown.update(n_steps=n_rollout_steps, actions=actions, values=last_values)
    callback.update_locals(shown)
    callback.on_rollout_end()
    return True


def _as_tensor(arrays: Outputs, device: th.device | None = None) -> Any:
    """Shares memory, so that a callback's edits reach the buffer. ``th.as_tensor`` takes twice as long."""
    if isinstance(arrays, np.ndarray) and (device is None or device.type == "cpu"):
        return th.from_numpy(arrays)
    return arrays if device is None else obs_as_tensor(arrays, device)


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
