"""Everything that a run writes as it goes: logs, checkpoints and the best model."""

import math
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger, TensorBoardOutputFormat, filter_excluded_keys

from sb3_ppo_variants.envs.episodes import metrics_in
from sb3_ppo_variants.runs import checkpoints, layout
from sb3_ppo_variants.runs.checkpoints import RunState
from sb3_ppo_variants.runs.csv_files import Log
from sb3_ppo_variants.runs.evaluation import Episode, count_cut, means_of
from sb3_ppo_variants.training.randomness import RandomStreams


class Recorder:
    """Takes up from the folder's checkpoint, if there is one. Without a folder it only keeps the counters."""

    def __init__(
        self,
        model: BaseAlgorithm,
        folder: Path | None,
        streams: RandomStreams,
        tensorboard: Path | None,
        stack: ExitStack,
    ) -> None:
        self._model, self._folder, self._streams = model, folder, streams
        self.state = self._saved_state(layout.MODEL)
        self._started = time.perf_counter() - self.state.wall_time
        self._returns = deque(self.state.recent_returns, layout.EPISODE_WINDOW)
        # The best model vouches for itself: it may be newer than the checkpoint.
        best = self._saved_state(layout.BEST_MODEL).evaluations[-1:]
        self.best = best[0] if best and math.isfinite(best[0][1]) else []

        writers: list[KVWriter] = [TensorBoardOutputFormat(str(tensorboard))] if tensorboard else []
        if folder:
            self._progress = Log(
                folder / layout.PROGRESS, self.state.progress_rows, layout.LOG_COLUMNS[layout.PROGRESS]
            )
            stack.callback(self._progress.close)
            self._episodes = Log(folder / layout.EPISODES, self.state.episode_rows, layout.LOG_COLUMNS[layout.EPISODES])
            stack.callback(self._episodes.close)
            self._writer = ProgressWriter(self._progress, self.state.iterations, self._started)
            writers.append(self._writer)
        model.set_logger(Logger(str(folder) if folder else None, writers))
        stack.callback(model.logger.close)
        for key, value in self.state.pending_logs.items():
            model.logger.record(key, value)

    @property
    def wall_time(self) -> float:
        return time.perf_counter() - self._started

    @property
    def train_mean_reward(self) -> float | None:
        return sum(self._returns) / len(self._returns) if self._returns else None

    def add_episode(self, record: dict[str, Any]) -> None:
        if not math.isfinite(record["r"]):
            return  # the run is about to end as diverged
        self._returns.append(record["r"])
        for name, value in metrics_in(record).items():
            recent = self.state.recent_metrics[name] = [
                *self.state.recent_metrics.get(name, ())[1 - layout.EPISODE_WINDOW :],
                value,
            ]
            self._model.logger.record(f"rollout/{name}", sum(recent) / len(recent))
        if self._folder:
            # The model counts a step only once the env has returned it.
            row = {
                "timestep": self._model.num_timesteps + self._model.n_envs,
                "reward": record["r"],
                "length": record["l"],
            }
            self._episodes.append(row | {key: value for key, value in record.items() if key not in ("r", "l", "t")})

    def add_evaluation(self, episodes: list[Episode], score: float | None, sign: int) -> None:
        """An evaluation without a score is logged, but cannot be the best."""
        self.state.last_means = means_of(episodes)
        for name, value in self.state.last_means.items():
            self._model.logger.record("eval/mean_reward" if name == "reward" else f"eval/{name}", value)
        self._model.logger.record("eval/mean_ep_length", fmean(episode.length for episode in episodes))
        if cut := count_cut(episodes):
            self._model.logger.record("eval/cut_episodes", cut)
        self.write_pending_logs()
        if score is not None:
            self.state.evaluations.append(evaluation := [self._model.num_timesteps, score])
            if not self.best or sign * score > sign * self.best[1]:
                self.best = evaluation
                self.save(layout.BEST_MODEL)

    def write_pending_logs(self) -> None:
        if self._model.logger.name_to_value:
            self._model.logger.record("time/total_timesteps", self._model.num_timesteps, exclude="tensorboard")
            self._model.logger.dump(self._model.num_timesteps)

    def save(self, name: str = layout.MODEL) -> None:
        if not self._folder:
            return
        state = self.state
        # A checkpoint must not count rows that a power cut could still take away.
        for table in (self._progress, self._episodes):
            table.flush(to_disk=name == layout.MODEL)
        state.progress_rows, state.episode_rows = self._progress.n_rows, self._episodes.n_rows
        state.iterations, state.wall_time, state.recent_returns = (
            self._writer.iterations,
            self.wall_time,
            [*self._returns],
        )
        pending = self._model.logger.name_to_value
        state.pending_logs = {key: value for key, value in pending.items() if isinstance(value, int | float)}
        checkpoints.save(self._folder / name, self._model, state, self._streams)

    def _saved_state(self, name: str) -> RunState:
        return checkpoints.read_state(self._folder / name) if self._folder else RunState()


class ProgressWriter(KVWriter):
    """SB3's ``progress.csv``. SB3 counts and times each ``learn`` call, and this the whole run.

    :param started: When the run would have begun, on ``time.perf_counter``'s clock, had it never been interrupted
    """

    def __init__(self, table: Log, iterations_before: int, started: float) -> None:
        self._table, self._started = table, started
        self._iterations_before = self.iterations = iterations_before

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        row = filter_excluded_keys(key_values, key_excluded, "csv")
        if "time/iterations" in row:
            self.iterations = row["time/iterations"] = self._iterations_before + row["time/iterations"]
        if "time/fps" in row:
            seconds = time.perf_counter() - self._started
            row |= {"time/fps": int(row["time/total_timesteps"] / seconds), "time/time_elapsed": int(seconds)}
        self._table.append(row)
        self._table.flush()

    def close(self) -> None:
        """The table's owner closes it."""
