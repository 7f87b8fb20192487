"""EnvPool's C++ environments as an SB3 ``VecEnv``."""

import secrets
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ppo_variants.checks import check_integer, did_you_mean
from sb3_ppo_variants.envs.batched import BatchedInfo, BatchedVecEnv, Info, Restart, info_of
from sb3_ppo_variants.errors import missing_extra

_TOO_CHEAP_FOR_THREADS = ("envpool.classic_control", "envpool.toy_text")
_SEEDS = 2**30  # a pool adds each env's index to its seed, in 32 signed bits


class EnvPoolVecEnv(BatchedVecEnv):
    """A synchronous pool. EnvPool fixes its seeds as it is made, so the reset after ``seed`` makes a new one.

    :param env_id: One of ``envpool.list_all_envs()``
    :param options: For ``envpool.make``. ``num_threads`` defaults to torch's, or to one for the cheapest tasks
    """

    def __init__(self, env_id: str, n_envs: int = 1, **options: Any) -> None:
        if not find_spec("envpool"):
            raise missing_extra("envpool", "EnvPool", "envpool")
        import envpool

        if env_id not in (known := envpool.list_all_envs()):
            raise ValueError(f"EnvPool has no env {env_id!r}.{did_you_mean(env_id, known)}")
        if fixed := options.keys() & {"num_envs", "batch_size", "max_num_players"}:
            raise ValueError(f"EnvPoolVecEnv steps n_envs single-player envs together, so it cannot take {fixed}")
        self._env_id = env_id
        families = [base.__module__ for base in type(envpool.make_spec(env_id)).__mro__]
        threads = 1 if any(family.startswith(_TOO_CHEAP_FOR_THREADS) for family in families) else th.get_num_threads()
        self._pool_options = {
            "num_envs": check_integer("n_envs", n_envs, 1),
            "num_threads": threads,
        } | options
        self._make(options.get("seed", secrets.randbelow(_SEEDS)))
        actions = self.simulator.action_space
        if isinstance(actions, spaces.Box):  # float32, as Gymnasium has it for the same tasks
            actions = spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        super().__init__(n_envs, self.simulator.observation_space, actions)

    def _make(self, seed: int) -> None:
        import envpool

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            self.simulator = envpool.make_gymnasium(self._env_id, **self._pool_options | {"seed": seed % _SEEDS})
            _ = self.simulator.observation_space, self.simulator.action_space  # made on first use

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, BatchedInfo]:
        if seed is not None:
            self.simulator.close()
            self._make(seed)
        return self.simulator.reset(options=options)

    def _restart(self, ended: np.ndarray, observations: Any, infos: list[Info]) -> Restart:
        # Left alone, the pool would spend the next step of these envs on the reset.
        firsts, info = self.simulator.reset(ended.astype(np.int32))
        return Restart(self._rows(observations, ended), infos, firsts, [info_of(info, i) for i in range(len(ended))])
