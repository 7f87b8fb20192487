"""Gymnasium's vector environments as SB3's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ppo_variants.envs.batched import BatchedInfo, BatchedVecEnv, Info, Restart, info_of
from sb3_ppo_variants.envs.observations import map_arrays, take_rows


class GymnasiumVecEnv(BatchedVecEnv):
    """Adapts a ``gymnasium.vector.VectorEnv``, in any autoreset mode.

    SB3 needs an episode's first observation in the step that ends the one before. Unless the env resets in that same
    step, it must therefore honour ``reset(options={"reset_mask": ...})``, as the sync and async ones do.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise ValueError(f"GymnasiumVecEnv takes a gymnasium.vector.VectorEnv, as from make_vec, got {env!r}")
        self.simulator = env
        base = env.unwrapped
        self._separate_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Sync and async envs write their mode into a metadata dict that their sub-envs' class shares.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._same_step = AutoresetMode(mode) == AutoresetMode.SAME_STEP
        layers = [env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        for layer in layers:
            if type(layer) in _PARTIAL_RESETS:
                layer.reset = partial(_reset_with_mask, layer)  # type: ignore[method-assign, assignment]
        self._known_to_reset_in_part = (self._separate_envs or type(base) is CartPoleVectorEnv) and all(
            type(layer).__module__.startswith("gymnasium.") for layer in layers
        )
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self._separate_envs:
            return super().get_attr(attr_name, indices)
        if not all(self.env_method("has_wrapper_attr", attr_name)):  # an error in a worker would close an async env
            raise AttributeError(f"The envs have no attribute {attr_name!r}")
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if not self._separate_envs:
            return super().set_attr(attr_name, value, indices)
        self._require_all(indices)
        self.simulator.unwrapped.set_attr(attr_name, [value] * self.num_envs)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if not self._separate_envs:
            return super().env_method(method_name, *args, indices=indices, **kwargs)
        if method_name != "get_wrapper_attr":
            self._require_all(indices)
        results = self.simulator.unwrapped.call(method_name, *args, **kwargs)
        return [results[index] for index in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.simulator.render()

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, BatchedInfo]:
        return self.simulator.reset(seed=seed, options=options)

    def _restart(self, ended: np.ndarray, observations: Any, infos: list[Info]) -> Restart:
        if self._same_step:
            finals = [info.pop("final_obs") for info in infos]
            final_infos = [info.pop("final_info", {}) for info in infos]
            return Restart(finals, final_infos, take_rows(observations, ended), infos)
        mask = np.zeros(self.num_envs, bool)
        mask[ended] = True
        fresh, info = self.simulator.reset(options={"reset_mask": mask.copy()})
        if not self._known_to_reset_in_part and _bytes_of(fresh, ~mask) != _bytes_of(observations, ~mask):
            raise ValueError(
                f"{self.simulator} cannot reset some of its envs and leave the others: it must honour "
                "reset(options={'reset_mask': ...}), or have AutoresetMode.SAME_STEP"
            )
        first_infos = [info_of(info, env) for env in ended.tolist()]
        return Restart(self._rows(observations, ended), infos, take_rows(fresh, ended), first_infos)


def _bytes_of(observations: Any, rows: np.ndarray) -> Any:
    return map_arrays(lambda array: np.asarray(array).tobytes(), take_rows(observations, rows))


def _reset_with_mask(layer: Any, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, BatchedInfo]:
    """``reset`` for those of Gymnasium's own classes that ignore a reset mask, or refuse one."""
    if options and "reset_mask" in options:
        return _PARTIAL_RESETS[type(layer)](layer, options["reset_mask"])
    return type(layer).reset(layer, seed=seed, options=options)


def _reset_cartpoles(env: Any, mask: np.ndarray) -> tuple[Any, BatchedInfo]:
    """Does now what the env's next step would."""
    env.state[:, mask] = env.np_random.uniform(env.low, env.high, (len(env.state), np.count_nonzero(mask)))
    env.steps[mask], env.prev_done[mask] = 0, False
    return env.state.T.astype(np.float32), {}


def _reset_without_counting(normalizer: Any, mask: np.ndarray) -> tuple[Any, BatchedInfo]:
    """The statistics hold the other envs' observations already."""
    observations, info = normalizer.env.reset(options={"reset_mask": mask})
    was_counting, normalizer.update_running_mean = normalizer.update_running_mean, False
    observations = normalizer.observations(observations)
    normalizer.update_running_mean = was_counting
    return observations, info


def _reset_keeping_sums(wrapper: Any, mask: np.ndarray) -> tuple[Any, BatchedInfo]:
    """The wrapper clears its sums over the episode for every env, so the other envs' are put back."""
    sums = {name: array[~mask] for name, array in vars(wrapper).items() if isinstance(array, np.ndarray)}
    result = type(wrapper).reset(wrapper, options={"reset_mask": mask})
    for name, kept in sums.items():
        vars(wrapper)[name][~mask] = kept
    return result


_PARTIAL_RESETS = {
    CartPoleVectorEnv: _reset_cartpoles,
    NormalizeObservation: _reset_without_counting,
    NormalizeReward: _reset_keeping_sums,
    RecordEpisodeStatistics: _reset_keeping_sums,
}
