"""A key that only says how a run begins is applied or refused when a fine-tuned run changes it."""

import pytest

from sb3_ppo_variants import ConfigError, fine_tuning_config, load_config, train

QUICK = {"n_timesteps": 64, "seed": 0, "eval_freq": 0, "final_eval_episodes": 1}
PARENT = {
    **{"n_envs": 1, "n_steps": 32, "batch_size": 32, "n_epochs": 2, "learning_rate": 1e-2, "use_sde": False},
    **{"objective": "adaptive_kl", "objective_kwargs": {"kl_coef": 2, "desired_kl": 100}},
    **{"policy_kwargs": {"log_std_init": -1}, "normalize": {"clip_obs": 5}},
}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    return folder, train(load_config("Pendulum-v1", **QUICK, **PARENT), folder).model


def start_of(folder, **overrides):
    seen = []

    def look(_, model):
        seen.extend([model.policy.log_std.item(), model.objective.kl_coef, model.get_vec_normalize_env().clip_obs])

    train(fine_tuning_config(folder, **QUICK, **overrides), on_start=look)
    return seen


def test_unchanged_keys_leave_what_the_parent_learnt(parent):
    folder, model = parent
    assert model.policy.log_std.item() != -1
    assert start_of(folder) == [model.policy.log_std.item(), 0.5, 5]


def test_changed_keys_are_applied(parent):
    changed = {"policy_kwargs": {"log_std_init": -3}, "objective_kwargs": {"kl_coef": 7}, "normalize": {"clip_obs": 2}}
    assert start_of(parent[0], **changed) == [-3, 7, 2]


def test_another_initialisation_is_refused(parent):
    with pytest.raises(ConfigError, match="ortho_init=False cannot apply"):
        start_of(parent[0], policy_kwargs={"ortho_init": False})
