"""The callback that evaluates, checkpoints and stops a run, always between an update and the next rollout."""

import time
import warnings
from collections.abc import Callable

from stable_baselines3.common.callbacks import BaseCallback
from tqdm import tqdm

from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.config.run_config import RunConfig, default_interval
from sb3_ppo_variants.errors import RunInterrupted
from sb3_ppo_variants.runs.evaluation import Episode, count_cut, means_of, play_episodes, score_of, selection_seed
from sb3_ppo_variants.runs.recorder import Recorder

#: The longest time between checkpoints, but for the rollout and update under way.
CHECKPOINT_SECONDS = 60.0


class RewardReached(Exception):
    """Ends ``learn`` at once. Returning False from ``on_step`` would first take a step of the next rollout."""


class Supervisor(BaseCallback):
    reads_locals = False

    def __init__(
        self,
        config: RunConfig,
        recorder: Recorder,
        progress: tqdm,
        stop_reward: float | None,
        should_stop: Callable[[], bool] | None,
        on_evaluation: Callable[[int, float], None] | None,
    ) -> None:
        super().__init__()
        self._config, self._recorder, self._progress = config, recorder, progress
        self._stop_reward, self._should_stop, self._on_evaluation = stop_reward, should_stop, on_evaluation
        self._evaluated_at: int | None = None
        self._save_freq = config.get("save_freq", default_interval(config["n_timesteps"]))

    def evaluate(self) -> None:
        """Score the model as it now stands, once."""
        timestep, evaluations = self.model.num_timesteps, self._recorder.state.evaluations
        if timestep in (self._evaluated_at, evaluations[-1][0] if evaluations else None):
            return
        episodes = self.play(self._config["eval_episodes"], selection_seed(self._config))
        self._evaluated_at, score = timestep, score_of(means_of(episodes), self._config)
        self._recorder.add_evaluation(episodes, score, self._config.sign)
        if score is None:
            name = self._config["best_metric"]
            warnings.warn(f"An evaluation gave no value for info[{name!r}], so it has no score", stacklevel=2)
            return
        self._progress.set_postfix_str(f"eval {score:.5g}" + " (cut)" * bool(count_cut(episodes)), refresh=False)
        if self._on_evaluation:
            self._on_evaluation(timestep, score)

    def play(self, n_episodes: int, seed: int) -> list[Episode]:
        started = time.perf_counter()
        agent = Agent.from_model(self.model, leave_out_wrappers=True)  # evaluation's envs have them all
        episodes = play_episodes(agent, self._config, n_episodes, seed, timestep=self.model.num_timesteps)
        self._recorder.state.eval_time += time.perf_counter() - started
        return episodes

    def show_progress(self) -> None:
        self._progress.update(min(self.model.num_timesteps, self._progress.total) - self._progress.n)

    def _on_training_start(self) -> None:
        self._previous, self._saved_at = self.model.num_timesteps, time.monotonic()
        if "trained_agent" in self._config.settings and not self.model.num_timesteps:
            self.evaluate()  # what the parent scores here, before any training

    def _on_rollout_start(self) -> None:
        previous, now = self._previous, self.model.num_timesteps
        self._previous = now
        self.show_progress()
        if (freq := self._config["eval_freq"]) and now // freq > previous // freq:
            self.evaluate()
            sign = self._config.sign if self._config.get("best_metric", "reward") == "reward" else 1
            reward = self._recorder.state.last_means["reward"]
            if self._stop_reward is not None and sign * reward >= sign * self._stop_reward:
                raise RewardReached
        stopping = self._should_stop is not None and self._should_stop()
        overdue = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        if stopping or overdue or now // self._save_freq > previous // self._save_freq:
            self._recorder.save()
            self._saved_at = time.monotonic()
        if stopping:
            raise RunInterrupted(f"Interrupted at step {now:,} of {self._config['n_timesteps']:,}")

    def _on_step(self) -> bool:
        return True
