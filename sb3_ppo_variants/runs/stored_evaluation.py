"""Evaluates a stored run, with its own wrappers, env arguments and normaliser."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.checks import check_choice, check_integer
from sb3_ppo_variants.config import spellings
from sb3_ppo_variants.config.env_checks import check_env
from sb3_ppo_variants.config.environments import for_evaluation
from sb3_ppo_variants.config.resolve import baseline_config
from sb3_ppo_variants.config.run_config import blamed_on
from sb3_ppo_variants.errors import ConfigError, missing_extra
from sb3_ppo_variants.files import Output, starts_with
from sb3_ppo_variants.runs.csv_files import table_bytes
from sb3_ppo_variants.runs.evaluation import Episode, final_seed, play_episodes
from sb3_ppo_variants.runs.stored import StoredRun

_EPISODE_COLUMNS = ("policy", "seed", "reward", "length")


def evaluate(
    run_dir: str | os.PathLike[str],
    n_episodes: int | None = None,
    *,
    seed: int | None = None,
    best: bool = False,
    deterministic: bool | None = None,
    env_kwargs: dict[str, Any] | None = None,
    baseline: str | None = None,
    render: bool = False,
    video: str | os.PathLike[str] | None = None,
) -> list[Episode]:
    """Play episodes with the model of a run folder, ours or RL Zoo's. The defaults repeat its final evaluation.

    :param seed: The first episode's seed. The others follow it
    :param best: Use ``best_model.zip`` rather than the last model
    :param env_kwargs: Changes to the run's own
    :param baseline: Play ``"random"``, ``"module:function"`` or ``"module:Class"`` in place of the model
    :param render: Show the episodes in a window
    :param video: A ``.gif`` or ``.mp4`` file for the first episode
    """
    run = StoredRun.at(Path(run_dir), best)
    if run.config is None:
        raise ConfigError(f"{run_dir} is not a run folder, so its env is unknown")
    config = for_evaluation(run.config)
    with blamed_on("Evaluation"):
        n_episodes = check_integer("episodes", config["final_eval_episodes"] if n_episodes is None else n_episodes, 1)
        seed = check_integer("seed", final_seed(config) if seed is None else seed, 0, 2**32 - 1)
        if render and video:
            raise ValueError("an env renders either to a window or to a video, so choose one")
        config = config.with_settings(
            env_kwargs=config.get("env_kwargs", {}) | spellings.mapping("env_kwargs", env_kwargs or {}),
            eval_deterministic=config["eval_deterministic"] if deterministic is None else deterministic,
        )
    if baseline:
        config = baseline_config(config, baseline)
    check_env(config)
    if render or video:
        mode = {"render_mode": "human" if render else "rgb_array"}
        config = config.with_settings(env_kwargs=config.get("env_kwargs", {}) | mode)

    with ExitStack() as stack:
        # In "human" mode an env draws itself at each step.
        on_frame = stack.enter_context(_filming(Path(video))) if video else (lambda *_: None) if render else None
        if baseline:
            return play_episodes(None, config, n_episodes, seed, on_frame)
        return run.play(config, n_episodes, seed, on_frame)


def episodes_file(path: Path) -> Output:
    return Output(path, "table of episodes", starts_with(",".join(_EPISODE_COLUMNS)))


def episodes_table(played: Mapping[str, Sequence[Episode]]) -> bytes:
    """:param played: By the policy's name"""
    every = [(policy, each) for policy, episodes in played.items() for each in episodes]
    names = list(dict.fromkeys(name for _, each in every for name in each.metrics))
    rows = ([policy, *each[:3], *map(each.metrics.get, names), each.cut] for policy, each in every)
    return table_bytes([*_EPISODE_COLUMNS, *names, "cut"], rows)


@contextmanager
def _filming(path: Path) -> Iterator[Callable[[VecEnv, int], None]]:
    with blamed_on(str(path)):
        is_gif = check_choice("video format", path.suffix.lower(), (".gif", ".mp4")) == ".gif"
    if not find_spec("imageio") or not (is_gif or find_spec("imageio_ffmpeg")):
        raise missing_extra("video", "Recording", '"imageio[ffmpeg]"')
    import imageio.v2 as imageio

    output = Output(path, "video")
    with TemporaryDirectory() as scratch:
        draft = Path(scratch, f"video{path.suffix.lower()}")
        with ExitStack() as stack:
            writers: list[Any] = []

            def add_frame(env: VecEnv, episode: int) -> None:
                if episode:
                    return
                if (frame := env.get_images()[0]) is None:
                    raise ConfigError("This env gives no picture in render_mode='rgb_array'")
                if not writers:
                    options = _video_options(env.get_attr("metadata")[0].get("render_fps", 30), is_gif)
                    writers.append(stack.enter_context(imageio.get_writer(draft, **options)))
                writers[0].append_data(frame)

            yield add_frame
        output.write(draft.read_bytes())


def _video_options(fps: float, is_gif: bool) -> dict[str, Any]:
    # Viewers slow down GIF frames that are shorter than 20 ms.
    return {"duration": max(20, 1000 / fps), "loop": 0} if is_gif else {"fps": fps, "macro_block_size": 2}
