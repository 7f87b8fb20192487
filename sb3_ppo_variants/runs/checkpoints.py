"""A run's zips. Each is one atomic file with the model, its normaliser, the random state and the run's counters."""

import io
import json
import pickle
import warnings
import zipfile
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms import archive
from sb3_ppo_variants.algorithms.persistence import PersistentAlgorithm
from sb3_ppo_variants.checks import check_format
from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.envs.observations import bytes_in
from sb3_ppo_variants.envs.preprocessing import Preprocessing
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.files import write_atomically
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.training.randomness import RandomStreams, derived_seed

_REPLAY_BUFFER = "replay_buffer.pkl"
MAX_REPLAY_BYTES = 500_000_000


@dataclass
class RunState:
    """What a run knows beyond its model."""

    evaluations: list[list[float]] = field(default_factory=list)  # timestep and score
    last_means: dict[str, float] = field(default_factory=dict)  # of the last evaluation: reward and metrics
    recent_metrics: dict[str, list[float]] = field(default_factory=dict)
    recent_returns: list[float] = field(default_factory=list)
    wall_time: float = 0.0
    eval_time: float = 0.0
    progress_rows: int = 0
    episode_rows: int = 0
    iterations: int = 0
    pending_logs: dict[str, float] = field(default_factory=dict)  # recorded, but not yet written


def save(path: Path, model: BaseAlgorithm, state: RunState, streams: RandomStreams) -> None:
    content = io.BytesIO()
    model.save(content)
    if not isinstance(model, PersistentAlgorithm):
        assert model.env is not None
        preprocessing = Preprocessing.of(model.env).state_dict()
        archive.add_state(content, {"preprocessing": preprocessing, "random_streams": streams.state_dict()})
    with zipfile.ZipFile(content, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as members:
        members.writestr(layout.RUN_STATE, json.dumps({"format_version": layout.FORMAT_VERSION, **asdict(state)}))
        replay: Any = getattr(model, "replay_buffer", None)
        if replay is not None and path.name == layout.MODEL and 2 * bytes_in(replay.observations) <= MAX_REPLAY_BYTES:
            members.writestr(_REPLAY_BUFFER, pickle.dumps(replay))
    write_atomically(path, content.getbuffer())


def read_state(path: Path, verify: bool = False) -> RunState:
    """That of a new run, if there is no such file.

    :param verify: Check the whole file against its checksums
    """
    if not path.exists():
        return RunState()
    try:
        with zipfile.ZipFile(path) as members:
            if verify and (damaged := members.testzip()):
                raise zipfile.BadZipFile(f"a wrong checksum in {damaged}")
            state = json.loads(members.read(layout.RUN_STATE))
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError) as error:
        what = "was saved again without the run's counters" if isinstance(error, KeyError) else f"is damaged ({error})"
        advice = (
            "Move it away, and the run picks a new best model from here on"
            if path.name == layout.BEST_MODEL
            else "Put the run's own file back, or start a new run from a model that opens, with train -i FILE"
        )
        raise ConfigError(f"{path} {what}, so the run cannot go on. {advice}") from error
    check_format(str(path.parent), state.pop("format_version"), layout.FORMAT_VERSION)
    return RunState(**state)


def resume(path: Path, config: RunConfig, env: VecEnv, streams: RandomStreams) -> BaseAlgorithm:
    """The model, around a new ``env``. A baseline's random state, which it does not own, goes into ``streams``."""
    if config.algorithm.is_ours:
        return config.algorithm.cls.load(path, env, config["device"])
    content = archive.read(path)
    saved = archive.read_state(content, str(path), skip=())
    if preprocessing := Preprocessing.from_state(saved["preprocessing"]):
        env = preprocessing.restore_normalizer(env)
    model = config.algorithm.cls.load(content, env, config["device"])
    model.set_random_seed(derived_seed(model.seed, model.num_timesteps))
    streams.load_state_dict(saved["random_streams"])
    with zipfile.ZipFile(content) as members:
        if _REPLAY_BUFFER in members.namelist():
            model.load_replay_buffer(io.BytesIO(members.read(_REPLAY_BUFFER)))
        elif hasattr(model, "replay_buffer"):
            model.learning_starts = model.num_timesteps + config["learning_starts"]
            warnings.warn("The replay buffer was too large to save, so the run refills it first", stacklevel=2)
    return model
