"""Keeps one model in step with its twins on other ranks, at the start of ``learn`` and between rollouts."""

import io
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback

from sb3_ppo_variants.envs import normalizer
from sb3_ppo_variants.training.callbacks import family_of
from sb3_ppo_variants.training.extensions.local_updates import LocalUpdates
from sb3_ppo_variants.training.extensions.registry import load_states, name_of, states_of
from sb3_ppo_variants.training.randomness import derived_seed, globals_preserved
from sb3_ppo_variants.training.ranks import Ranks

# These decide how many messages an update has, and how long they are.
_MUST_MATCH = ("n_steps", "n_envs", "batch_size", "n_epochs", "critic_epochs", "target_kl", "standardize_returns")
_FROM_RANK_0 = ("num_timesteps", "_n_updates", "_total_budget", "_return_scale", "_objective")


class Team:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.seeded = False
        self._started = False
        self._agreed_statistics: list[normalizer.State] = []

    def __deepcopy__(self, memo: Any) -> "Team":
        return Team(self.ranks)

    def start(self, model: Any, total_timesteps: float, callback: Any) -> float:
        """Take rank 0's state, and give its ``total_timesteps``."""
        self._check_alike(model)
        keeps_weights = self._started and any(isinstance(each, LocalUpdates) for each in model.extensions)
        total_timesteps, packed = self.ranks.from_first(lambda: (total_timesteps, _pack(model)))
        attributes, parameters, extensions, self._agreed_statistics = cloudpickle.loads(packed)
        self._started = True
        if self.ranks.rank:
            vars(model).update(attributes)
            if not keeps_weights:
                model.set_parameters(th.load(io.BytesIO(parameters), model.device, weights_only=True))
                load_states(model.extensions, extensions)
            self._set_statistics(model)
            self._seed_apart(model)
            _silence(model, callback)
        return total_timesteps

    def collect(self, model: Any, collect: Callable[[], bool]) -> bool:
        """A rollout on every rank. If one is stopped or fails, so are all, once the others have finished theirs."""
        start = model.num_timesteps

        def own_part() -> tuple[bool, int, list[normalizer.State]]:
            completed = collect()
            return completed, (model.num_timesteps - start) // self.ranks.size, _statistics(model)

        completed, steps, statistics = zip(*self.ranks.each(own_part), strict=True)
        model.num_timesteps = start + sum(steps)
        self._agreed_statistics = [
            normalizer.pooled(agreed, [each[index] for each in statistics])
            for index, agreed in enumerate(self._agreed_statistics)
        ]
        self._set_statistics(model)
        return all(completed)

    def _check_alike(self, model: Any) -> None:
        own = {name: getattr(model, name) for name in _MUST_MATCH} | {
            "extensions": list(map(name_of, model.extensions)),
            "number of normalisers": len(normalizer.normalizers_in(model.env)),
            "shapes of the weights": [tuple(parameter.shape) for parameter in model.policy.parameters()],
        }
        first, *others = self.ranks.gather(own)
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other[name]):
                raise ValueError(
                    f"Ranks must agree on {name}, but rank 0 has {first[name]} and rank {rank} {other[name]}"
                )

    def _set_statistics(self, model: Any) -> None:
        for wrapper, state in zip(normalizer.normalizers_in(model.env), self._agreed_statistics, strict=True):
            normalizer.set_statistics(wrapper, state)

    def _seed_apart(self, model: Any) -> None:
        """The same script has probably given every rank the same seeds. Rank 0 keeps them."""
        if not self.seeded:
            with globals_preserved(model.device):
                with model._streams.lent(model.device):
                    base = np.random.randint(2**31)
                model.set_random_seed(derived_seed(derived_seed(base, model.num_timesteps), self.ranks.rank))
            model._last_obs, self.seeded = None, True


def _statistics(model: Any) -> list[normalizer.State]:
    return [normalizer.state_of(wrapper) for wrapper in normalizer.normalizers_in(model.env)]


def _pack(model: Any) -> bytes:
    parameters = io.BytesIO()
    th.save(model.get_parameters(), parameters)  # which, unlike a pickle, can be loaded onto another device
    attributes = {name: getattr(model, name) for name in _FROM_RANK_0}
    return cloudpickle.dumps((attributes, parameters.getvalue(), states_of(model.extensions), _statistics(model)))


def _silence(model: Any, callback: Any) -> None:
    model.verbose, model.tensorboard_log = 0, None
    for each in family_of(callback):
        if isinstance(each, EvalCallback):
            each.log_path, each.verbose = None, 0
        elif isinstance(each, CheckpointCallback):
            each.save_vecnormalize, each.verbose = False, 0
