"""Gymnasium's vector environments as SB3's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ppo_variants.envs.batched import BatchedVecEnv, Restart
from sb3_ppo_variants.envs.infos import Infos, row_of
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

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        return self.simulator.reset(seed=seed, options=options)

    def _restart(self, ended: np.ndarray, observations: Any, infos: Infos) -> Restart:
        if self._same_step:
            for env in ended.tolist():
                infos[env] = row_of(infos.batched.get("final_info", {}), env)
            return Restart([infos.batched["final_obs"][env] for env in ended], take_rows(observations, ended))
        finals = self._rows(observations, ended)
        if type(self.simulator) is CartPoleVectorEnv:
            return Restart(finals, _restart_cartpoles(self.simulator, ended))
        mask = np.isin(np.arange(self.num_envs), ended)
        fresh, _ = self.simulator.reset(options={"reset_mask": mask.copy()})
        if _bytes_of(take_rows(fresh, ~mask)) != _bytes_of(take_rows(observations, ~mask)):
            raise ValueError(
                f"{self.simulator} cannot reset some of its envs and leave the others: it must honour "
                "reset(options={'reset_mask': ...}), or have AutoresetMode.SAME_STEP"
            )
        return Restart(finals, take_rows(fresh, ended))


def _bytes_of(observations: Any) -> Any:
    return map_arrays(lambda array: np.asarray(array).tobytes(), observations)


def _restart_cartpoles(env: Any, ended: np.ndarray) -> np.ndarray:
    """Gymnasium's own NumPy env has no reset mask, so this does now what its next step would."""
    env.state[:, ended] = env.np_random.uniform(env.low, env.high, (len(env.state), len(ended)))
    env.steps[ended], env.prev_done[ended] = 0, False
    return env.state[:, ended].T
