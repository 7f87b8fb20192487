"""A study's folder: whether the study may use it, and the configs, tables and pictures that it leaves there."""

import hashlib
from pathlib import Path

from optuna.trial import FrozenTrial, TrialState

from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.files import Output, check_can_be_folder, free_if_empty, mark_folder, mark_of, starts_with
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.csv_files import table_bytes
from sb3_ppo_variants.studies import plots
from sb3_ppo_variants.studies.finalists import Finalist, verdict
from sb3_ppo_variants.studies.records import outcome_of

_TRIALS, _FINALISTS, _BEST = "trials.csv", "finalists.csv", "best.yml"
_is_table_of_trials = starts_with("trial,outcome,score,seeds,reached_at,")
_BY_CONTENT = {
    _TRIALS: _is_table_of_trials,
    _FINALISTS: starts_with("trial,base,search_score,seeds,"),
    _BEST: starts_with("# Trial ", "# Nothing beat the base config", "# There is no winner"),
}


class StudyFolder:
    """It may hold other files too, but only one study's results.

    :raises ConfigError: If one of the study's outputs would replace something else
    """

    def __init__(self, path: Path) -> None:
        self.path, self.finalists = path, path / "finalists"
        free_if_empty(path)
        if layout.is_run_folder(path):
            raise ConfigError(f"{path} is a training run: choose another --run-dir")
        for folder in (path / "trials", self.finalists):
            check_can_be_folder(folder)
        # Version 0.1.0 kept no record of its outputs.
        self._is_unmarked_study = (
            not mark_of(path) and (path / _TRIALS).is_file() and _is_table_of_trials(path / _TRIALS)
        )
        configs = [f"trials/{file.name}" for file in path.glob("trials/trial_*.yml") if file.stem[6:].isdigit()]
        self._earlier_outputs = [self._output(name) for name in (*_BY_CONTENT, *plots.NAMES, *configs)]

    def claim(self, study: str, is_new: bool) -> None:
        """
        :param study: What tells the study from any other: its storage's name and its own
        :param is_new: Whether the storage has yet to hear of it
        """
        if is_new and (self._is_unmarked_study or any(self.finalists.glob("*/trial_*"))):
            raise ConfigError(f"{self.path} is the folder of another study: choose another --run-dir")
        unrecorded = [each for each in self._earlier_outputs if self._is_unmarked_study and each.path.exists()]
        for output in unrecorded:
            output.write(output.path.read_bytes())
        mark_folder(self.path, f"study {hashlib.sha256(study.encode()).hexdigest()}")
        (self.path / "trials").mkdir(exist_ok=True)  # an empty folder would be free again

    def write_trials(self, trials: list[FrozenTrial], env_id: str) -> None:
        names = list(dict.fromkeys(name for trial in trials for name in trial.params))
        rows = []
        for trial in trials:
            known = trial.user_attrs
            error = known.get("error", "its heartbeats stopped") if trial.state == TrialState.FAIL else None
            score = trial.value if trial.state == TrialState.COMPLETE else None
            seeds = " ".join(map(str, known.get("seeds", ())))
            facts = [*map(known.get, ("reached_at", "steps", "seconds")), error, known.get("cut_episodes")]
            rows.append([trial.number, outcome_of(trial), score, seeds, *facts, *map(trial.params.get, names)])
            if "config" in known:
                config = yaml_io.to_text({env_id: known["config"]}).encode()
                self._output(f"trials/trial_{trial.number}.yml").write(config)
        header = ["trial", "outcome", "score", "seeds", "reached_at", "steps", "seconds", "error", "cut_episodes"]
        self._output(_TRIALS).write(table_bytes([*header, *names], rows))

    def write_plots(self, trials: list[FrozenTrial]) -> None:
        for name, picture in plots.draw_plots(trials).items():
            self._output(name).write(picture)

    def write_result(self, finalists: list[Finalist]) -> None:
        header = ["trial", "base", "search_score", "seeds", "mean", "low", "high", "reached_at"]
        rows = (
            [
                *(each.trial, each.is_base, each.search_score, len(each.scores), *map(float, each.estimate)),
                *(each.reached_at, each.failures, each.cut_episodes),
            ]
            for each in finalists
        )
        self._output(_FINALISTS).write(table_bytes([*header, "failures", "cut_episodes"], rows))
        self._output(_BEST).write(f"# {verdict(finalists)}\n{finalists[0].config.to_yaml()}".encode())

    def _output(self, name: str) -> Output:
        is_unmarked_output = _BY_CONTENT.get(name, lambda _: self._is_unmarked_study)
        return Output(self.path / name, "study's result", is_unmarked_output)
