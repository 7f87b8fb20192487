"""Lets an installed RL Zoo train, tune and replay our algorithms with its own scripts."""

from functools import cache
from pathlib import Path
from typing import Any

from sb3_ppo_variants.experiments.config import values
from sb3_ppo_variants.experiments.config.algorithms import ALGORITHMS

_OURS = {name: algorithm for name, algorithm in ALGORITHMS.items() if algorithm.is_ours}


@cache
def register_with_rl_zoo() -> None:
    """Call this before the Zoo's ``train()`` or ``enjoy()``. They then take ``--algo ppo_variant``.

    Without ``--conf-file`` it gets the Zoo's entries for PPO, and it is tuned over the Zoo's search space for PPO.
    """
    import rl_zoo3
    from rl_zoo3 import hyperparams_opt
    from rl_zoo3.exp_manager import ExperimentManager

    for name, algorithm in _OURS.items():
        rl_zoo3.ALGOS[name] = algorithm.cls
        for table in (hyperparams_opt.HYPERPARAMS_SAMPLER, hyperparams_opt.HYPERPARAMS_CONVERTER):
            table[name] = table[algorithm.family]

    read_hyperparameters = ExperimentManager.read_hyperparameters

    def read_ours_too(manager: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if manager.algo not in _OURS:
            return read_hyperparameters(manager)
        config = Path(manager.config)
        if config.parts[-2:] == ("hyperparams", f"{manager.algo}.yml") and not config.exists():
            manager.config = str(config.with_stem(_OURS[manager.algo].family))
        hyperparameters, as_written = read_hyperparameters(manager)
        # The Zoo knows neither of these, and would pass their text on as it is.
        if "ent_coef" in hyperparameters:
            hyperparameters["ent_coef"] = values.as_schedule(hyperparameters["ent_coef"])
        if options := hyperparameters.get("objective_kwargs"):
            hyperparameters["objective_kwargs"] = values.objective_options(values.mapping("objective_kwargs", options))
        return hyperparameters, as_written

    ExperimentManager.read_hyperparameters = read_ours_too
