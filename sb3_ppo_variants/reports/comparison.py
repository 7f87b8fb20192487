"""The numbers of a report: scores by task and setting, and aggregates across tasks."""

from collections import defaultdict
from itertools import combinations

import numpy as np

from sb3_ppo_variants.reports import statistics
from sb3_ppo_variants.reports.reading import RunResult
from sb3_ppo_variants.reports.statistics import Estimate
from sb3_ppo_variants.reports.text import with_interval
from sb3_ppo_variants.runs.layout import ENDED, cut_remark

_CURVE_POINTS = 100


class Comparison:
    def __init__(self, runs: list[RunResult], sign: int = 1) -> None:
        """:param sign: -1 if lower scores are better"""
        self._sign = sign
        self.runs = runs
        self.envs = list(dict.fromkeys(run.env for run in runs))
        self.settings = list(dict.fromkeys(run.setting for run in runs))
        self.scores: dict[tuple[str, str], np.ndarray] = {}
        #: The runs behind those scores, in the same order.
        self.scored_runs: dict[tuple[str, str], list[RunResult]] = {}
        for env in self.envs:
            ended = [run for run in runs if run.env == env and run.status in ENDED]
            scores = statistics.with_worst_for_failed([run.score for run in ended], [run.failed for run in ended], sign)
            for setting in self.settings if not np.isnan(scores).all() else ():
                if any(own := [run.setting == setting for run in ended]):
                    self.scores[env, setting] = scores[own]
                    self.scored_runs[env, setting] = [run for run in ended if run.setting == setting]
        self.means = {key: statistics.mean(scores) for key, scores in self.scores.items()}

        scored = [setting for setting in self.settings if any((env, setting) in self.scores for env in self.envs)]
        #: The tasks on which every setting has a score, and so the only fair ground for aggregates.
        self.shared_envs = [env for env in self.envs if scored and all((env, each) in self.scores for each in scored)]
        random = {run.setting for run in runs if run.entry.get("baseline") == "random"} & {*scored}
        #: The setting whose mean is 0 on the normalised scale. Without one, that is each task's worst run.
        self.zero = min(random, default=None)
        scored = [setting for setting in scored if setting not in random]
        normalised = {setting: [self._normalised(env, setting) for env in self.shared_envs] for setting in scored}
        comparable = normalised if self.shared_envs and len(scored) > 1 else {}
        self.normalised_means = {name: statistics.pooled_mean(tasks) for name, tasks in comparable.items()}
        self.interquartile_means = {name: statistics.interquartile_mean(tasks) for name, tasks in comparable.items()}
        self.improvements = {
            (a, b): statistics.probability_of_improvement(comparable[a], comparable[b])
            for a, b in combinations(comparable, 2)
        }

    def failures_and_cuts(self, env: str, setting: str) -> tuple[int, int]:
        """How many of a mean's runs failed, and how many of its episodes were cut at ``eval_max_steps``."""
        runs = self.scored_runs[env, setting]
        return sum(run.failed for run in runs), sum(run.cut_episodes for run in runs)

    def described_mean(self, env: str, setting: str) -> str:
        failures, cuts = self.failures_and_cuts(env, setting)
        remarks = [f"{failures} failed"] * bool(failures) + [cut_remark(cuts)] * bool(cuts)
        return "; ".join([with_interval(self.means[env, setting]), *remarks])

    def metric_means(self) -> dict[tuple[str, str, str], Estimate]:
        """By task, setting and metric."""
        values = defaultdict(list)
        for run in self.runs:
            for name, value in run.metrics.items() if run.status in ENDED and run.status != "diverged" else ():
                values[run.env, run.setting, name].append(value)
        return {key: statistics.mean(np.array(each)) for key, each in values.items()}

    def differences_between_two(self) -> dict[tuple[str, str, str], Estimate]:
        """By task, setting and other setting, for each task that compares just two learners."""
        differences = {}
        for env in self.envs:
            learners = {run.setting for run in self.runs if run.env == env and "baseline" not in run.entry}
            if len(names := [name for name in self.settings if name in learners and (env, name) in self.scores]) == 2:
                differences[env, names[0], names[1]] = statistics.difference(
                    *(self.scores[env, name] for name in names)
                )
        return differences

    def differences_from_baselines(self) -> dict[tuple[str, str, str], Estimate]:
        """By task, setting and baseline. Runs with one seed are scored on the same episodes, so they are paired."""
        scored = [
            (run, score)
            for key, runs in self.scored_runs.items()
            for run, score in zip(runs, self.scores[key], strict=True)
        ]
        differences = defaultdict(list)
        for baseline, its_score in (each for each in scored if "baseline" in each[0].entry):
            for run, score in (each for each in scored if "baseline" not in each[0].entry):
                if (run.env, run.entry.get("seed")) == (baseline.env, baseline.entry.get("seed")):
                    differences[run.env, run.setting, baseline.setting].append(score - its_score)
        return {key: statistics.mean(np.array(each)) for key, each in differences.items()}

    def curve(self, env: str, setting: str, name: str) -> tuple[np.ndarray, Estimate] | None:
        """One quantity over training, averaged over seeds."""
        runs = [run for run in self.runs if (run.env, run.setting) == (env, setting) and name in run.curves]
        if not runs:
            return None
        end = max(max(run.timesteps, run.curves[name].index[-1]) for run in runs)
        steps = np.linspace(0, end, _CURVE_POINTS + 1)[1:]
        columns = []
        for run in runs:
            curve = run.curves[name]
            values = np.interp(steps, curve.index, curve.to_numpy(), left=np.nan)
            # A run that has ended keeps its last reward. One that was cut short counts only as far as it got.
            columns.append(
                values if name == "reward" and run.status in ENDED else np.where(steps <= run.timesteps, values, np.nan)
            )
        return steps, statistics.mean(np.stack(columns, axis=-1))

    def _normalised(self, env: str, setting: str) -> np.ndarray:
        """1 is the task's best run."""
        everyone = self._sign * np.concatenate([scores for (task, _), scores in self.scores.items() if task == env])
        zero = self._sign * self.scores[env, self.zero].mean() if self.zero else everyone.min()
        spread, scores = everyone.max() - zero, self._sign * self.scores[env, setting]
        return (scores - zero) / spread if spread else 1 + np.sign(scores - zero)
