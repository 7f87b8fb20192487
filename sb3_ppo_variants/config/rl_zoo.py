"""Lets an installed RL Zoo train, tune and replay our algorithms with its own scripts."""

from functools import cache
from pathlib import Path
from typing import Any

from sb3_ppo_variants.config import by_objective, spellings
from sb3_ppo_variants.config.expressions import to_yaml_value
from sb3_ppo_variants.config.run_config import ALGORITHMS

# Each with the Zoo's algorithm whose configs and search space it takes. The Zoo's evaluation passes no masks.
_OURS = {"ppo_variant": "ppo", "ppo_variant_lstm": "ppo_lstm"}


@cache
def register_with_rl_zoo() -> None:
    """After this, the Zoo's ``train()`` and ``enjoy()`` take ``--algo ppo_variant`` or ``ppo_variant_lstm``.

    Without ``--conf-file`` it gets the Zoo's entries for PPO, and it is tuned over the Zoo's search space for PPO.
    """
    import rl_zoo3
    from rl_zoo3 import hyperparams_opt
    from rl_zoo3.exp_manager import ExperimentManager

    for name, twin in _OURS.items():
        rl_zoo3.ALGOS[name] = ALGORITHMS[name].cls
        for table in (hyperparams_opt.HYPERPARAMS_SAMPLER, hyperparams_opt.HYPERPARAMS_CONVERTER):
            table[name] = table[twin]

    read_hyperparameters = ExperimentManager.read_hyperparameters

    def read_ours_too(manager: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if manager.algo not in _OURS:
            return read_hyperparameters(manager)
        config = Path(manager.config)
        if config.parts[-2:] == ("hyperparams", f"{manager.algo}.yml") and not config.exists():
            manager.config = str(config.with_stem(_OURS[manager.algo]))
        hyperparameters, as_written = read_hyperparameters(manager)
        given, source = hyperparameters.pop(by_objective.KEY, None), str(manager.config)
        as_written.pop(by_objective.KEY, None)
        if sections := by_objective.checked_sections(given, ALGORITHMS[manager.algo].defaults, source):
            objective, overrides = hyperparameters.get("objective", "clip"), manager.custom_hyperparams or {}
            for entry in (hyperparameters, as_written):
                entry |= {key: to_yaml_value(x) for key, x in sections.get(objective, {}).items()} | overrides
        # The Zoo knows none of these, and would pass their text on as it is.
        for key in {"ent_coef", "critic_learning_rate"} & hyperparameters.keys():
            hyperparameters[key] = spellings.as_schedule(hyperparameters[key])
        if options := hyperparameters.get("objective_kwargs"):
            hyperparameters["objective_kwargs"] = spellings.objective_options(
                spellings.mapping("objective_kwargs", options)
            )
        return hyperparameters, as_written

    ExperimentManager.read_hyperparameters = read_ours_too
