"""The rollout loop, with Stable-Baselines3's order of events and its ``locals`` for callbacks."""

from typing import Any, Protocol

import numpy as np
import torch as th
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.customisation import customisation
from sb3_ppo_variants.engines.interface import Collector, Observations, Outputs
from sb3_ppo_variants.envs.actions import ActionLayout, MaskChecker
from sb3_ppo_variants.envs.episodes import ended_envs
from sb3_ppo_variants.envs.observations import check_step
from sb3_ppo_variants.errors import NonFiniteError
from sb3_ppo_variants.policies.recurrence import LstmStates
from sb3_ppo_variants.training.returns import RolloutEnds, Timeout


class Model(Protocol):
    """What training asks of an algorithm. Its settings are attributes too, under the names in ``Settings``."""

    policy: ActorCriticPolicy
    rollout_buffer: RolloutBuffer
    env: VecEnv | None
    n_envs: int
    device: th.device
    num_timesteps: int
    verbose: int
    use_masking: bool

    def rollout_position(self) -> tuple[Observations, np.ndarray, LstmStates]:
        """Where the envs stand: their observations, which of them start an episode, and the policy's memory."""

    def set_rollout_position(
        self, observations: Observations | None, episode_starts: np.ndarray, lstm_states: LstmStates
    ) -> None:
        """Set the position. Without observations, the next ``learn`` resets the envs."""

    def record_episode_infos(self, infos: list[dict[str, Any]], dones: np.ndarray) -> None: ...

    def set_random_seed(self, seed: int | None) -> None: ...

    def get_parameters(self) -> dict[str, dict]: ...

    def set_parameters(self, load_path_or_dict: Any) -> None: ...


def run_rollout(
    model: Model,
    env: VecEnv,
    collector: Collector,
    ends: RolloutEnds,
    audience: "Audience",
    noise_period: int,
    n_ranks: int,
) -> bool:
    """Fill the buffer. False means that a callback asked to stop.

    :param noise_period: The steps after which gSDE draws its noise again, or 0 for never
    """
    act, store, on_step = collector.act, collector.store, audience.callback.on_step
    set_position, last_step = model.set_rollout_position, audience.n_steps - 1
    watched, n_steps, steps_at_once = audience.reads_locals, audience.n_steps, env.num_envs * n_ranks
    quiet_infos = getattr(env.unwrapped, "reports_only_at_episode_ends", False)
    mask_checker, masks = MaskChecker(model.policy.action_space) if model.use_masking else None, None
    step_env: Any = env.step
    new_obs, dones, new_states = model.rollout_position()
    ended, none_ended = ended_envs(dones), np.zeros_like(dones)
    copy: Any = _copy_dict if isinstance(new_obs, dict) else np.array  # which keeps an image's memory layout

    for step in range(n_steps):
        # These are stored after the env's next step, which may write into the arrays that it gave.
        obs, episode_starts, states = copy(new_obs), dones.copy() if ended else none_ended, new_states
        if noise_period and step % noise_period == 0:
            collector.reset_noise()
        if mask_checker:
            masks = mask_checker.read(env)
        try:
            env_actions, new_states = act(obs, episode_starts, masks, states)
        except FloatingPointError as error:
            detail = "no action can be drawn; the weights or the observations are too large"
            raise NonFiniteError("policy output", model.num_timesteps, detail) from error

        new_obs, rewards, dones, infos = step_env(env_actions)
        model.num_timesteps += steps_at_once
        if rewards.dtype.kind != "f":
            rewards = rewards.astype(np.float32)  # integers would truncate the bootstrap

        if watched or step == last_step:
            audience.show_choice(obs, episode_starts, masks, collector.outputs(), env_actions, new_states)
            audience.show_step(step, new_obs, rewards, dones, infos)
        # A callback that reads the step may repair it in place. The others should not evaluate or save a bad one.
        if watched:
            go_on = on_step()
            check_step(new_obs, rewards, model.num_timesteps)
            collector.follow_edits()
            audience.locals.update(idx=env.num_envs - 1, done=dones[-1])
        else:
            check_step(new_obs, rewards, model.num_timesteps)
            go_on = on_step()
        # Even after a stop the env has moved on, so a later `learn` must start from here.
        set_position(new_obs, dones, new_states)
        if not go_on:
            collector.flush()
            return False

        ended = ended_envs(dones)
        if ended or not (quiet_infos or (len(infos) == 1 and "episode" not in infos[0])):
            model.record_episode_infos(infos, dones)
        if ended and (timeouts := ends.timeouts(collector.critic, ended, infos, step, new_states, model.num_timesteps)):
            rewards = ends.bootstrapped(rewards, timeouts)
            audience.show_timeout(timeouts[-1])
        store(obs, rewards, episode_starts, masks, states)

    collector.flush()
    audience.show_end(ends.finish(collector.critic, new_obs, dones, new_states))
    return True


def _copy_dict(observations: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key: np.array(array) for key, array in observations.items()}


class Audience:
    """A rollout's callback, and the ``locals`` that it would see in Stable-Baselines3."""

    def __init__(
        self, callback: sb3.BaseCallback, model: Model, env: VecEnv, buffer: RolloutBuffer, n_steps: int
    ) -> None:
        self.callback, self.n_steps = callback, n_steps
        #: Filling ``locals`` takes time. If no callback reads them, they are filled at the last step alone.
        self.reads_locals = reads_locals(callback)
        self.locals: dict[str, Any] = {"self": model, "env": env, "callback": callback, "rollout_buffer": buffer}
        self.locals["n_rollout_steps"] = n_steps
        if hasattr(buffer, "action_masks"):
            self.locals["use_masking"] = model.use_masking
        self._policy, self._device, self._actions = model.policy, model.device, ActionLayout(model.policy.action_space)

    def show_choice(
        self,
        obs: Observations,
        episode_starts: np.ndarray,
        masks: np.ndarray | None,
        outputs: tuple[np.ndarray, Outputs, Outputs],
        env_actions: np.ndarray,
        lstm_states: LstmStates,
    ) -> None:
        shown, (actions, values, log_probs) = self.locals, outputs
        shown["obs_tensor"] = _as_tensor(obs, self._device)
        shown["actions"], shown["values"], shown["log_probs"] = actions, _as_tensor(values), _as_tensor(log_probs)
        shown["clipped_actions"] = env_actions if self._actions.is_continuous else actions
        if "use_masking" in shown:
            shown["action_masks"] = masks
        if lstm_states is not None:
            shown["lstm_states"] = lstm_states
            shown["episode_starts"] = th.tensor(episode_starts, dtype=th.float32, device=self._device)

    def show_step(
        self, step: int, new_obs: Observations, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        self.locals.update(n_steps=step, new_obs=new_obs, rewards=rewards, dones=dones, infos=infos)
        self.callback.update_locals(self.locals)

    def show_timeout(self, timeout: Timeout) -> None:
        if self.reads_locals:
            self.locals["terminal_obs"] = self._policy.obs_to_tensor(timeout.observation)[0]
            self.locals["terminal_value"] = th.tensor([timeout.value], device=self._device)

    def show_end(self, last_values: th.Tensor) -> None:
        if self._actions.is_index:
            self.locals["actions"] = self.locals["actions"].reshape(-1, 1)
        self.locals.update(n_steps=self.n_steps, values=last_values)
        self.callback.update_locals(self.locals)


def _as_tensor(arrays: Outputs, device: th.device | None = None) -> Any:
    """Shares memory, so that a callback's edits reach the buffer. ``th.as_tensor`` takes twice as long."""
    if isinstance(arrays, np.ndarray) and (device is None or device.type == "cpu"):
        return th.from_numpy(arrays)
    return arrays if device is None else obs_as_tensor(arrays, device)


# These neither read a step's locals nor edit the weights.
_INDIFFERENT = (
    sb3.CallbackList,
    sb3.CheckpointCallback,
    sb3.ConvertCallback,
    sb3.EvalCallback,
    sb3.EveryNTimesteps,
    sb3.LogEveryNTimesteps,
    sb3.ProgressBarCallback,
    sb3.StopTrainingOnNoModelImprovement,
    sb3.StopTrainingOnRewardThreshold,
)


def reads_locals(callback: object) -> bool:
    """True unless the callback and all its children are known not to look, or declare ``reads_locals = False``."""
    # Only a class's own word counts, since a subclass may well look.
    if callback is None or vars(type(callback)).get("reads_locals") is False:
        return False
    if customisation(callback, _INDIFFERENT):
        return True
    if isinstance(callback, sb3.LogEveryNTimesteps):
        return False
    return any(map(reads_locals, _children(callback)))


def family_of(callback: object) -> list[object]:
    """The callback, or list of them, and all that they hold."""
    children = callback if isinstance(callback, list) else _children(callback)
    return [callback, *(member for child in children for member in family_of(child))]


def _children(callback: object) -> list[object]:
    """A plain function, held by ConvertCallback, counts as a child, and so as reading them."""
    held = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    return [child for child in [*held, *getattr(callback, "callbacks", ())] if child is not None]
