"""The one function that builds and trains a run from a config."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from sb3_ppo_variants.config import building, environments
from sb3_ppo_variants.config.env_checks import check_env, completed
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.errors import ConfigError, NonFiniteError, missing_extra
from sb3_ppo_variants.runs import checkpoints
from sb3_ppo_variants.runs.evaluation import check_can_evaluate, final_seed, play_episodes
from sb3_ppo_variants.runs.fine_tuning import start_from_parent
from sb3_ppo_variants.runs.folder import RunFolder
from sb3_ppo_variants.runs.layout import Summary
from sb3_ppo_variants.runs.recorder import Recorder
from sb3_ppo_variants.runs.stored import StoredRun
from sb3_ppo_variants.runs.summaries import final_figures, identity, summarise
from sb3_ppo_variants.runs.supervisor import RewardReached, Supervisor
from sb3_ppo_variants.training.randomness import RandomStreams, derived_seed, globals_preserved
from sb3_ppo_variants.training.ranks import Ranks, join_ranks, place_in_job


@dataclass(frozen=True)
class Run:
    """
    :param config: As it ran, with its seed
    :param summary: What ``summary.json`` holds
    :param model: The last model, whose env is closed. None if the folder's run had finished already
    """

    config: RunConfig
    summary: dict[str, Any]
    model: BaseAlgorithm | None


def train(
    config: RunConfig,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    callback: BaseCallback | None = None,
    progress_bar: bool = False,
    tensorboard_log: str | os.PathLike[str] | None = None,
    should_stop: Callable[[], bool] | None = None,
    on_start: Callable[[RunConfig, BaseAlgorithm], None] | None = None,
    on_evaluation: Callable[[int, float], None] | None = None,
) -> Run:
    """Train a run, or the rest of one. A run that diverges returns with that status, and does not raise.

    Under torchrun, call it on every rank. Rank 0 keeps the folder and evaluates, and the others get its summary.

    :param run_dir: Where to write, or the folder of a run to finish or extend. With None, nothing is written
    :param callback: Runs beside the config's own
    :param tensorboard_log: A folder for TensorBoard's events
    :param should_stop: Asked after each update. True saves a checkpoint and raises ``RunInterrupted``
    :param on_start: Called with the config and the model, new or resumed, before the first step
    :param on_evaluation: Called with the timestep and the score of each periodic evaluation
    :raises ConfigError: Before any folder is made, if the config cannot be built or does not fit the folder
    """
    folder = None if run_dir is None else RunFolder(Path(run_dir))
    if place_in_job()[1] > 1 and ("baseline" in config.settings or not config.algorithm.is_ours):
        raise ConfigError(f"{config.source}: {config.label} cannot combine with several ranks: run it without torchrun")
    ranks = join_ranks()
    is_follower = bool(ranks and ranks.rank)
    config = _on_first_rank(ranks, partial(_ready, config, folder))
    if tensorboard_log and not find_spec("tensorboard"):
        raise missing_extra("tensorboard", "Logging to TensorBoard", "tensorboard")
    if config.get("stop_reward") is not None and not config["eval_freq"]:
        raise ConfigError(f"{config.source}, key 'stop_reward': it needs periodic evaluation, but eval_freq is 0")

    with ExitStack() as stack:
        stack.enter_context(_torch_threads(config["n_threads"]))
        stack.enter_context(globals_preserved(th.device("cpu")))
        stop_reward = environments.reward_to_stop_at(config)
        check_env(config)
        if "baseline" in config.settings:
            return _score_baseline(config, folder)
        # An env may draw numbers as it is built.
        set_random_seed(derived_seed(config["seed"], ranks.rank) if ranks and is_follower else config["seed"])
        env = environments.build_env(
            config, config["n_envs"], lambda _, record: None if is_follower else recorder.add_episode(record)
        )
        stack.enter_context(closing(env))
        callbacks = [*building.build_callbacks(config), *filter(None, [callback])]
        if ranks and is_follower:
            return _follow(building.build_model(config, env), config, callbacks, ranks)
        check_can_evaluate(config, env)
        checkpoint, streams = folder.checkpoint() if folder else None, RandomStreams()
        if checkpoint is None:
            config, model = _new_model(config, env, streams)

        if summary := _on_first_rank(ranks, partial(_claim, folder, config, stack)):
            return Run(config, summary, None)
        # Another process may have saved one before this had the folder.
        if folder and (checkpoint := checkpoint or folder.checkpoint()):
            with blamed_on(f"{checkpoint} cannot be resumed", errors=(ValueError, KeyError)):
                model = checkpoints.resume(checkpoint, config, env, streams)
        if on_start:
            on_start(config, model)
        events = Path(tensorboard_log) if tensorboard_log else None
        recorder = Recorder(model, folder.path if folder else None, streams, events, stack)
        total = config["n_timesteps"]
        progress = tqdm(
            total=total, initial=min(model.num_timesteps, total), unit="step", unit_scale=True, disable=not progress_bar
        )
        supervisor = Supervisor(
            config, recorder, stack.enter_context(progress), stop_reward, should_stop, on_evaluation
        )

        with streams.lent(model.device):
            outcome = _learn(model, config, recorder, supervisor, callbacks)
        summary = summarise(config, model, recorder, outcome)
        if folder:
            folder.write_summary(summary)
        return Run(config, _on_first_rank(ranks, lambda: summary), model)


def _ready(config: RunConfig, folder: RunFolder | None) -> RunConfig:
    """With its seed, and all that depends on its env."""
    config, stored = completed(config), folder.config() if folder else None
    if "seed" not in config.settings:
        config = config.with_settings(seed=(stored or config).get("seed", secrets.randbelow(2**31)))
    if folder:
        folder.check_fits(config)
    return config


def _new_model(config: RunConfig, env: VecEnv, streams: RandomStreams) -> tuple[RunConfig, BaseAlgorithm]:
    """With the config, which gains a note on each thing that a fine-tuned model takes from its parent."""
    model = building.build_model(config, env)
    if "trained_agent" in config.settings:
        config = replace(config, notes=(*config.notes, *start_from_parent(model, config)))
    streams.capture(model.device)
    return config, model


def _claim(folder: RunFolder | None, config: RunConfig, stack: ExitStack) -> Summary | None:
    """Hold the folder until the stack closes. Returns an ended run's summary, scored as ``config`` asks."""
    summary = stack.enter_context(folder.claimed(config)) if folder else None
    if folder and summary and folder.needs_new_score(config, summary):
        if "baseline" in config.settings:
            summary |= _baseline_figures(config)
        else:
            episodes = StoredRun.at(folder.path).play(config, config["final_eval_episodes"], final_seed(config))
            summary |= final_figures(episodes, config)
        folder.replace_score(config, summary)
    return summary


def _on_first_rank(ranks: Ranks | None, make: Callable[[], Any]) -> Any:
    return ranks.from_first(make) if ranks else make()


def _follow(model: BaseAlgorithm, config: RunConfig, callbacks: list[BaseCallback], ranks: Ranks) -> Run:
    """A further rank's side of ``train``. ``learn`` brings it rank 0's weights, counters and budget."""
    summary: dict[str, Any] = ranks.from_first(dict)
    if summary:
        return Run(config, summary, None)
    with suppress(RewardReached, NonFiniteError):
        model.learn(0, callbacks, reset_num_timesteps=False)
    return Run(config, ranks.from_first(dict), model)


def _learn(
    model: BaseAlgorithm, config: RunConfig, recorder: Recorder, supervisor: Supervisor, others: list[BaseCallback]
) -> dict[str, Any]:
    """Train to the end, save, and score the last model."""
    callback = CallbackList([*others, supervisor]) if others else supervisor
    try:
        try:
            model.learn(max(0, config["n_timesteps"] - model.num_timesteps), callback, reset_num_timesteps=False)
        except RewardReached:
            callback.on_training_end()
        supervisor.show_progress()
        supervisor.evaluate()
        recorder.save()
        episodes = supervisor.play(config["final_eval_episodes"], final_seed(config))
    except ValueError as error:
        # The baselines have no check of their own, and fail in a distribution's constructor.
        if not isinstance(error, NonFiniteError) and "to satisfy the constraint" not in str(error):
            raise
        recorder.write_pending_logs()
        if isinstance(error, NonFiniteError) and config.algorithm.is_ours:
            recorder.save()
        reached: dict[str, Any] = {"reward": recorder.train_mean_reward, **recorder.state.last_means}
        score = reached.get(config.get("best_metric", "reward"))
        outcome = {"mean_reward": reached.pop("reward"), "std_reward": None, "metrics": reached, "score": score}
        return {"status": "diverged", **outcome, "error": str(error)[:500]}
    status = "finished" if model.num_timesteps >= config["n_timesteps"] else "stopped"
    return {"status": status, **final_figures(episodes, config)}


def _score_baseline(config: RunConfig, folder: RunFolder | None) -> Run:
    """A run that is only its final evaluation."""
    with ExitStack() as stack:
        if (summary := _claim(folder, config, stack)) is None:
            summary = identity(config) | {"num_timesteps": 0, "status": "finished", **_baseline_figures(config)}
            summary |= {"evaluations": [], "steps_per_second": 0}
            if folder:
                folder.write_summary(summary)
    return Run(config, summary, None)


def _baseline_figures(config: RunConfig) -> Summary:
    figures = final_figures(play_episodes(None, config, config["final_eval_episodes"], final_seed(config)), config)
    return figures | {"train_mean_reward": figures["mean_reward"]}


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = th.get_num_threads()
    th.set_num_threads(count)
    try:
        yield
    finally:
        th.set_num_threads(before)
