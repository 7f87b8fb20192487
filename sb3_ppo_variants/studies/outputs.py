"""What a study leaves in its folder: configs, tables and the verdict."""

from pathlib import Path

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.files import write_atomically
from sb3_ppo_variants.reports import statistics
from sb3_ppo_variants.reports.text import with_interval
from sb3_ppo_variants.runs.tables import write_csv
from sb3_ppo_variants.studies.finalists import Finalist
from sb3_ppo_variants.studies.records import outcome_of


def write_trials(trials: list[FrozenTrial], env_id: str, folder: Path) -> None:
    names = list(dict.fromkeys(name for trial in trials for name in trial.params))
    rows = []
    for trial in trials:
        known = trial.user_attrs
        error = known.get("error", "its heartbeats stopped") if trial.state == TrialState.FAIL else None
        score = trial.value if trial.state == TrialState.COMPLETE else None
        seeds = " ".join(map(str, known.get("seeds", ())))
        facts = map(known.get, ("reached_at", "steps", "seconds"))
        rows.append([trial.number, outcome_of(trial), score, seeds, *facts, error, *map(trial.params.get, names)])
        file = folder / "trials" / f"trial_{trial.number}.yml"
        if "config" in known and not file.exists():
            write_atomically(file, yaml_io.to_text({env_id: known["config"]}).encode())
    header = ["trial", "outcome", "score", "seeds", "reached_at", "steps", "seconds", "error", *names]
    write_csv(folder / "trials.csv", header, rows)


def write_result(finalists: list[Finalist], folder: Path) -> None:
    write_csv(
        folder / "finalists.csv",
        ["trial", "base", "search_score", "seeds", "mean", "low", "high", "reached_at"],
        (
            [each.trial, each.is_base, each.search_score, len(each.scores), *map(float, each.estimate), each.reached_at]
            for each in finalists
        ),
    )
    write_atomically(folder / "best.yml", f"# {verdict(finalists)}\n{finalists[0].config.to_yaml()}".encode())


def verdict(finalists: list[Finalist]) -> str:
    winner, base = finalists[0], next(each for each in finalists if each.is_base)
    score = f"{with_interval(winner.estimate)} on {len(winner.scores)} fresh seeds"
    if winner is base:
        return f"Nothing beat the base config, which scores {score}."
    if winner.estimate.value == base.estimate.value:
        return f"Trial {winner.trial} scores {score}, as the base config does, but gets there sooner."
    gain = statistics.mean(winner.config.sign * np.subtract(winner.scores, base.scores))
    doubt = "" if gain.low > 0 else ", which may be chance"
    return f"Trial {winner.trial} scores {score}. Its gain over the base config is {with_interval(gain)}{doubt}."
