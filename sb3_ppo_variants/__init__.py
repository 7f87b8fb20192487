"""A fast drop-in for Stable-Baselines3's PPO, with KL objectives and value clipping."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# The public names. Each is imported on first use, since SB3 and torch take over a second.
if TYPE_CHECKING:
    from sb3_ppo_variants.algorithms.agent import Agent as Agent
    from sb3_ppo_variants.algorithms.contrib_forms import MaskablePPOVariant as MaskablePPOVariant
    from sb3_ppo_variants.algorithms.contrib_forms import MaskableRecurrentPPOVariant as MaskableRecurrentPPOVariant
    from sb3_ppo_variants.algorithms.contrib_forms import RecurrentPPOVariant as RecurrentPPOVariant
    from sb3_ppo_variants.algorithms.masking import MaskedEvalCallback as MaskedEvalCallback
    from sb3_ppo_variants.algorithms.masking import evaluate_policy as evaluate_policy
    from sb3_ppo_variants.algorithms.ppo_variant import PPOVariant as PPOVariant
    from sb3_ppo_variants.config.building import from_recipe as from_recipe
    from sb3_ppo_variants.config.config_file import load_config as load_config
    from sb3_ppo_variants.config.rl_zoo import register_with_rl_zoo as register_with_rl_zoo
    from sb3_ppo_variants.config.suites import load_suite as load_suite
    from sb3_ppo_variants.envs.batched import EnvPoolVecEnv as EnvPoolVecEnv
    from sb3_ppo_variants.envs.batched import GymnasiumVecEnv as GymnasiumVecEnv
    from sb3_ppo_variants.envs.lean_dummy import LeanDummyVecEnv as LeanDummyVecEnv
    from sb3_ppo_variants.envs.lean_normalize import LeanVecNormalize as LeanVecNormalize
    from sb3_ppo_variants.errors import ConfigError as ConfigError
    from sb3_ppo_variants.errors import CutEpisodesWarning as CutEpisodesWarning
    from sb3_ppo_variants.errors import NonFiniteError as NonFiniteError
    from sb3_ppo_variants.errors import RankError as RankError
    from sb3_ppo_variants.errors import RunInterrupted as RunInterrupted
    from sb3_ppo_variants.objectives.base import Objective as Objective
    from sb3_ppo_variants.reports.report import report as report
    from sb3_ppo_variants.runs.export import export as export
    from sb3_ppo_variants.runs.fine_tuning import fine_tuning_config as fine_tuning_config
    from sb3_ppo_variants.runs.stored import load_agent as load_agent
    from sb3_ppo_variants.runs.stored_evaluation import evaluate as evaluate
    from sb3_ppo_variants.runs.sweeps import bench as bench
    from sb3_ppo_variants.runs.training import train as train
    from sb3_ppo_variants.studies.own_study import PruningCallback as PruningCallback
    from sb3_ppo_variants.studies.own_study import sample_hyperparameters as sample_hyperparameters
    from sb3_ppo_variants.studies.study import tune as tune
    from sb3_ppo_variants.training.extensions.auxiliary import AuxiliaryLoss as AuxiliaryLoss

__version__ = "0.1.0"

# Read from the imports above, which type checkers and editors need, so that the names are listed once.
_HOMES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(__name__)
    for alias in node.names
}
# A star import must work without sb3-contrib.
__all__ = [name for name, home in _HOMES.items() if not home.endswith("contrib_forms")]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
