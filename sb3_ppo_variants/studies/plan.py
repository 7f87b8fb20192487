"""What a study searches, as its workers need to know it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import optuna

from sb3_ppo_variants.checks import check_format
from sb3_ppo_variants.config.run_config import SCORING_KEYS, RunConfig, describe_differences
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.studies import trial_configs
from sb3_ppo_variants.studies.space import SearchSpace, in_effect
from sb3_ppo_variants.studies.storages import Location, Storage

FORMAT_VERSION = 1

# Lenient: a trial goes only if its best score so far is below three quarters of the finished trials' at that point,
# and never in the first two fifths of its budget.
_KEPT_PERCENT = 75
_WARM_UP_SHARE = 0.4
_RULE = "search space, "


@dataclass(frozen=True)
class Plan:
    base: RunConfig
    space: SearchSpace
    location: Location
    study_name: str
    n_trials: int
    trial_seeds: list[int]
    n_evaluations: int
    pruning: bool
    trial_timeout: float | None
    deadline: float  # on time.time()'s clock
    command_id: str
    command_pid: int

    @property
    def direction(self) -> Literal["maximize", "minimize"]:
        return "maximize" if self.base.sign > 0 else "minimize"

    def config_for(self, drawn: dict[str, Any]) -> RunConfig:
        config = trial_configs.apply(drawn, self.base, self.space.source)
        return config.with_settings(eval_freq=max(1, config["n_timesteps"] // self.n_evaluations))

    def study_in(self, storage: Storage) -> optuna.Study:
        """Create or load the study. Call it within a turn."""
        warm_up = round(_WARM_UP_SHARE * self.n_evaluations)
        lenient = optuna.pruners.PercentilePruner(_KEPT_PERCENT, 5, n_warmup_steps=warm_up, n_min_trials=3)
        study = optuna.create_study(
            storage=storage.optuna,
            study_name=self.study_name,
            direction=self.direction,
            load_if_exists=True,
            sampler=optuna.samplers.RandomSampler(),  # never asked: each trial's values are enqueued
            pruner=lenient if self.pruning else optuna.pruners.NopPruner(),
        )
        self._check_definition(study)
        return study

    def _check_definition(self, study: optuna.Study) -> None:
        definition = {
            **self.base.comparable(),
            **{key: self.base[key] for key in ("eval_episodes", *SCORING_KEYS) if key in self.base.settings},
            **{_RULE + key: rule for key, rule in json.loads(json.dumps(self.space.description())).items()},
            "trial seeds": self.trial_seeds,
            "evaluations a trial": self.n_evaluations,
        }
        stored = study.user_attrs.get("ppo_variants")
        if stored is None:
            if study.get_trials(deepcopy=False):
                raise ConfigError(
                    f"The study {self.study_name!r} was made by another tool: choose another --study-name and --run-dir"
                )
            study.set_user_attr("ppo_variants", {"format_version": FORMAT_VERSION, "definition": definition})
            return
        check_format(f"The study {self.study_name!r}", stored["format_version"], FORMAT_VERSION)
        if differences := describe_differences(
            *(in_effect(each, _RULE) for each in (stored["definition"], definition))
        ):
            raise ConfigError(
                f"The study {self.study_name!r} searches something else. "
                f"Choose another --run-dir (and with --storage, another --study-name), or match:{differences}"
            )
