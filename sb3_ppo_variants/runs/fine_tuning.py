"""Starts a new run from a trained model."""

import os
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.persistence import PersistentAlgorithm
from sb3_ppo_variants.algorithms.saved_model import SavedModel
from sb3_ppo_variants.config.config_file import ConfigFile
from sb3_ppo_variants.config.resolve import resolve_entry
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs.actions import takes_masks
from sb3_ppo_variants.envs.normalizer import normalizers_in
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.objectives import AdaptiveKL
from sb3_ppo_variants.policies.recurrence import is_recurrent_policy
from sb3_ppo_variants.runs.evaluation import check_spaces
from sb3_ppo_variants.runs.stored import StoredRun
from sb3_ppo_variants.training.extensions.builtin import name_of

# What the weights were trained for, and so cannot come from another config.
_ARCHITECTURE = ("policy", "policy_kwargs", "use_sde", "normalize", "frame_stack")
_OF_ONE_RUN = ("seed", "name", "task", "eval_freq", "save_freq", "stop_reward")


def fine_tuning_config(
    trained_agent: str | os.PathLike[str],
    env_id: str | None = None,
    conf_file: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> RunConfig:
    """The config of a run that starts from one of our runs, an RL Zoo run folder, or a zip.

    It is the parent's config. With ``conf_file``, or for a bare zip, it is the usual entry with the parent's network.
    """
    parent = StoredRun.at(Path(trained_agent).absolute())
    overrides["trained_agent"] = str(parent.file)
    if parent.config and conf_file is None:
        entry = {key: value for key, value in parent.config.settings.items() if key not in _OF_ONE_RUN}
        return resolve_entry(env_id or parent.config.env_id, entry, parent.config.source, overrides, "the overrides")
    if parent.config:
        network = {
            key: parent.config.get(key) for key in _ARCHITECTURE if key != "use_sde" or key in parent.config.settings
        }
    else:
        network = _network_of(parent.read())
    env_id = env_id or (parent.config.env_id if parent.config else None)
    return ConfigFile(conf_file).resolve(env_id, network | overrides, "the overrides")


def _network_of(saved: SavedModel) -> dict[str, Any]:
    cls, stages = saved.data["policy_class"], saved.preprocessing.stages
    network = {"policy": cls, "policy_kwargs": saved.data["policy_kwargs"], "normalize": False, "frame_stack": None}
    forms = "_mask" * takes_masks(cls) + "_lstm" * is_recurrent_policy(cls)
    network |= {"algo": f"ppo_variant{forms}"} if forms else {}
    network |= {} if takes_masks(cls) and "_lstm" not in forms else {"use_sde": saved.data["use_sde"]}
    for stage in stages:
        if stage["kind"] == "normalize":
            network["normalize"] = {
                key: x for key, x in stage["state"]["settings"].items() if key not in ("training", "gamma")
            }
        elif stage["kind"] == "frame_stack":
            network["frame_stack"] = stage["state"]["n_stack"]
    return network


def start_from_parent(model: BaseAlgorithm, config: RunConfig) -> list[str]:
    """Give a new model its parent's state. Returns a line for each part, saying what became of it."""
    parent = StoredRun.at(Path(config["trained_agent"]))
    saved, env = parent.read(), model.env
    assert env is not None
    check_spaces(saved.data["observation_space"], saved.data["action_space"], env)
    notes = [
        f"Weights: {_inherit_weights(model, saved, config)}",
        f"Normaliser: {_inherit_normalizer(env, saved, config)}",
        f"Optimizer: {_inherit_moments(model, saved)}",
    ]
    if isinstance(objective := getattr(model, "objective", None), AdaptiveKL):
        origin = _inherit_kl_coef(objective, saved, parent.config)
        notes.append(f"KL coefficient: {objective.kl_coef:g}, {origin}")
    if isinstance(model, PersistentAlgorithm):
        notes += _inherit_extras(model, saved)
    return [*notes, "Steps and schedules: start again, over this run's budget"]


def _inherit_weights(model: BaseAlgorithm, saved: SavedModel, config: RunConfig) -> str:
    """Two of ``policy_kwargs`` act only when weights are made. Where they are new, one is applied and one refused."""
    own, theirs = model.policy_kwargs, saved.data["policy_kwargs"]
    if "ortho_init" in own and own["ortho_init"] != theirs.get("ortho_init", True):
        raise ConfigError(
            f"{config.source}, key 'policy_kwargs': ortho_init={own['ortho_init']} cannot apply, "
            "since the weights come from the parent. Leave it out."
        )
    weights, note = saved.parameters["policy"], f"from {config['trained_agent']}"
    if "log_std" in weights and "log_std_init" in own and own["log_std_init"] != theirs.get("log_std_init"):
        weights = {**weights, "log_std": th.full_like(weights["log_std"], own["log_std_init"])}
        note += f", but log_std starts again at {own['log_std_init']:g}"
    try:
        model.policy.load_state_dict(weights)
    except RuntimeError as error:
        raise ConfigError(f"{config.source}: the parent's network is not this config's: {error}") from error
    return note


def _inherit_normalizer(env: VecEnv, saved: SavedModel, config: RunConfig) -> str:
    with blamed_on(config.source, "normalize"):
        own = normalizers_in(env)
        if saved.preprocessing.normalizer_states and not own:
            raise ValueError("the parent trained with a normaliser, so this run needs one too")
        if not saved.preprocessing.normalizer_states and any(each.norm_obs for each in own):
            raise ValueError("the parent trained on raw observations, so this run cannot normalise them")
        saved.preprocessing.restore_normalizer(env)
    if not saved.preprocessing.normalizer_states:
        return "new, for rewards" if own else "none"
    # These two came with the parent's statistics, but the config has the last word.
    if isinstance(options := config["normalize"], dict):
        for key in options.keys() & {"clip_obs", "epsilon"}:
            setattr(own[-1], key, options[key])
    return "the parent's statistics, which go on adapting"


def _inherit_kl_coef(objective: AdaptiveKL, saved: SavedModel, parents_config: RunConfig | None) -> str:
    """A ``kl_coef`` that differs from the one that the parent began with is a new start."""
    if saved.objective.get("name") != "adaptive_kl":
        return "from the config"
    options = parents_config.get("objective_kwargs", {}) if parents_config else {}
    if objective.kl_coef != options.get("kl_coef", AdaptiveKL().kl_coef):
        return "from the config"
    objective.kl_coef = min(max(saved.objective["options"]["kl_coef"], objective.min_kl_coef), objective.max_kl_coef)
    return "as the parent had adapted it"


def _inherit_extras(model: PersistentAlgorithm, saved: SavedModel) -> list[str]:
    """What belongs to the parent's weights: the scale of the critic's outputs, and any auxiliary network."""
    trainer = model.trainer
    names = [name_of(extension) for extension in trainer.extensions if extension.terms()]
    states = [state for state in saved.extras.get("extension_states", []) if state["name"] in names]
    with blamed_on("The parent"):
        trainer.load_state_dict({"return_scale": saved.extras.get("return_scale"), "extension_states": states})
    trainer.hold_std(model.policy)
    theirs = {state["name"] for state in states}
    return [f"{name}: " + ("the parent's network" if name in theirs else "new") for name in names]


def _inherit_moments(model: BaseAlgorithm, saved: SavedModel) -> str:
    optimizer, theirs = model.policy.optimizer, saved.parameters["policy.optimizer"]
    own = optimizer.state_dict()
    if [("betas" in group, group["params"]) for group in own["param_groups"]] != [
        ("betas" in group, group["params"]) for group in theirs["param_groups"]
    ] or type(optimizer) is not saved.agent().policy.optimizer_class:
        return "new, since the parent's is of another kind"
    optimizer.load_state_dict({"state": theirs["state"], "param_groups": own["param_groups"]})
    return "the parent's moments, with this config's rate"
