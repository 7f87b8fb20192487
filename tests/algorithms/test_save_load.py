import io
import json
import resource
import signal
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ppo_variants import Objective, PPOVariant, load_agent
from tests.helpers import (
    ROOT,
    Calls,
    assert_identical,
    assert_same_training_state,
    collect,
    copy_rollout,
    logs_of,
    noise_env,
    run_python,
    small_model,
    update,
    weights_of,
)

ADAPTIVE = {"objective": "adaptive_kl", "objective_kwargs": {"desired_kl": 0.5, "factor": 4}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


def rewrite_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = json.dumps(change(json.loads(members[name])))
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


@pytest.mark.slow
def test_adapted_beta_survives_in_a_new_process(path):
    model = small_model("CartPole-v1", **ADAPTIVE).learn(64)
    assert model.objective.kl_coef == 1 / 16
    model.save(path)
    code = """
import sys
from sb3_ppo_variants import PPOVariant
model = PPOVariant.load(sys.argv[1], "CartPole-v1")
print(model.objective.kl_coef, "numba" in sys.modules, model.learn(32).logger.name_to_value["train/kl_coef"])
"""
    assert run_python(code, path).stdout.split() == ["0.0625", "False", "0.0625"]


@pytest.mark.slow
def test_sb3_alone_opens_our_zip_and_trains_on(path):
    schedule = LinearSchedule(0.1, 0.02, 1)
    small_model("CartPole-v1", ent_coef=schedule, clip_range_vf=5, vf_clip_mode="max", **ADAPTIVE).learn(64).save(path)
    code = """
import sys
sys.modules["sb3_ppo_variants"] = None
import gymnasium
from stable_baselines3 import PPO
model = PPO.load(sys.argv[1], gymnasium.make("CartPole-v1")).learn(32, reset_num_timesteps=False)
print(round(model.ent_coef, 6), model.num_timesteps)
"""
    assert run_python(code, path).stdout.split() == ["0.02", "96"]


@pytest.mark.parametrize(("saver", "loader"), [(PPO, PPOVariant), (PPOVariant, PPO)])
def test_cross_loading_continues_with_the_same_update(saver, loader, path):
    original = small_model(noise_env("box"), algorithm=saver, gamma=0.9, clip_range=0.05, ent_coef=0.1).learn(64)
    original.save(path)
    loaded = loader.load(path, noise_env("box"), device="cpu")
    assert_identical(loaded, original)
    copy_rollout(collect(original), loaded)
    update(original), update(loaded)
    assert_same_training_state(loaded, original)


def test_our_state_is_plain_data(path):
    schedule = LinearSchedule(2.0, 1.0, 0.5)
    small_model(objective="fixed_kl", objective_kwargs={"kl_coef": schedule}, ent_coef=schedule).save(path)
    with zipfile.ZipFile(path) as archive:
        text = archive.read("ppo_variant.json").decode()
    assert ":pickle:" not in text
    assert json.loads(text)["format_version"] == 1
    loaded = PPOVariant.load(path)
    assert loaded.ent_coef(0.75) == loaded.objective.state_dict()["kl_coef"](0.75) == 1.5


def test_settings_and_user_code_survive(path):
    class Scaled(Objective):
        def __init__(self, scale):
            self.scale = scale

        def loss(self, ratio, advantage, kl):
            return -self.scale * ratio * advantage

    kwargs = {"clip_range_vf": 3.0, "vf_clip_mode": "max", "engine": "torch", "ent_coef": lambda progress: progress / 4}
    small_model(objective=Scaled(7), **kwargs).save(path)
    loaded = PPOVariant.load(path)
    assert (loaded.objective.scale, loaded.vf_clip_mode, loaded.engine, loaded.ent_coef(1)) == (7, "max", "torch", 0.25)


def test_an_objective_whose_code_is_gone_can_be_replaced(path, tmp_path, monkeypatch):
    (tmp_path / "gone.py").write_text("from sb3_ppo_variants.objectives import Clip\nclass Mine(Clip): pass")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        small_model(objective=__import__("gone").Mine()).save(path)
        del sys.modules["gone"]
    with pytest.raises(ValueError, match=r"Could not restore 'objective'.*gone.*objective=\.\.\."):
        PPOVariant.load(path)
    assert PPOVariant.load(path, objective="fixed_kl").objective.kl_coef == 3
    assert load_agent(path).predict(np.zeros(5))[0] in range(4)


@pytest.mark.parametrize(
    "key", ["preprocessing", "extensions", "extension_states", "critic_learning_rate", "random_streams", "return_scale"]
)
def test_the_advice_for_a_value_that_cannot_be_restored_works(path, key):
    small_model(VecNormalize(noise_env()), extensions="gradient_noise", critic_learning_rate=0.1).learn(64).save(path)
    rewrite_member(path, "ppo_variant.json", lambda state: state | {key: {":pickle:": ""}})
    with pytest.raises(ValueError, match=rf"Could not restore '{key}'.* PPOVariant.load\(\.\.\., {key}=None\)"):
        PPOVariant.load(path)
    PPOVariant.load(path, **{key: None}).save(path)
    assert PPOVariant.load(path, VecNormalize(noise_env())).learn(64, reset_num_timesteps=False).num_timesteps == 128


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"objective": "adaptive_kl"}, {"kl_coef": 0.25, "desired_kl": 0.5}),
        ({"objective_kwargs": {"desired_kl": 0.02}}, {"kl_coef": 0.25, "desired_kl": 0.02, "factor": 4}),
        ({"objective_kwargs": {"kl_coef": 5}}, {"kl_coef": 5, "desired_kl": 0.5}),
        ({"objective": "fixed_kl"}, {"kl_coef": 3}),
    ],
)
def test_overriding_the_objective(path, overrides, expected):
    small_model(**ADAPTIVE).learn(64).save(path)
    assert expected.items() <= PPOVariant.load(path, **overrides).objective.state_dict().items()


def test_other_overrides_take_effect(path):
    small_model(ent_coef=LinearSchedule(1, 0, 1)).learn(64).save(path)
    overrides = {"learning_rate": 0.01, "gamma": 0.5, "ent_coef": 0.2, "n_steps": 8, "stats_window_size": 2}
    model = PPOVariant.load(path, noise_env(n_envs=4), engine="torch", **overrides).learn(64)
    assert (logs_of(model)["train/learning_rate"], model.rollout_buffer.gamma, model.ent_coef) == (0.01, 0.5, 0.2)
    assert (model.active_engine, model.rollout_buffer.size(), model.ep_info_buffer.maxlen) == ("torch", 8, 2)
    zeros = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0, "ent_coef": 0.0}
    assert PPOVariant.load(path, custom_objects=zeros).ent_coef == 0


@pytest.mark.parametrize("action", ["box", "discrete"])
def test_a_resumed_run_is_the_unbroken_one(engine, action, path):
    whole = small_model(noise_env(action), engine=engine, **ADAPTIVE).learn(256)
    first = small_model(noise_env(action), engine=engine, **ADAPTIVE).learn(128)
    first.save(path)
    np.random.seed(9), th.manual_seed(9)
    resumed = PPOVariant.load(path, first.env, "cpu", force_reset=False).learn(128, reset_num_timesteps=False)
    assert_identical(resumed, whole)


def test_a_checkpoint_inside_learn_holds_the_live_random_state(path):
    model = small_model()
    # Stop where the update ends, before the next rollout draws anything.
    model.learn(128, Calls(on_rollout_start=lambda callback: callback.n_calls == 32 and model.save(path)))
    env = small_model().learn(64).env
    assert_identical(PPOVariant.load(path, env, force_reset=False).learn(64, reset_num_timesteps=False), model)


def test_a_fresh_env_does_not_replay_the_first_episodes(path):
    def first_observation(model):
        return model.learn(64, reset_num_timesteps=False).rollout_buffer.observations[0].tolist()

    original = small_model()
    at_start = first_observation(original)
    original.save(path)
    resumed, again = (first_observation(PPOVariant.load(path, noise_env())) for _ in range(2))
    assert resumed == again != at_start
    assert first_observation(PPOVariant.load(path, noise_env(), seed=0)) == at_start


def test_loading_does_not_reseed_the_process(path):
    small_model().learn(64).save(path)
    draws = {(PPOVariant.load(path), np.random.rand(), th.rand(1).item())[1:] for _ in range(3)}
    assert len(draws) == 3


def test_a_full_disk_leaves_the_previous_file(path):
    model = small_model()
    model.save(path)
    before = path.read_bytes()
    model.learn(64)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    model.unpicklable = (x for x in ())
    with pytest.raises(TypeError, match="generator"):
        model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_process_killed_in_mid_write_leaves_the_previous_file(path):
    small_model().save(path)
    before = path.read_bytes()
    code = """
import resource, signal, sys
from sb3_ppo_variants import PPOVariant
model = PPOVariant("MlpPolicy", "CartPole-v1")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
model.save(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-B", "-c", code, path]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before


def test_paths_follow_sb3s_rules(tmp_path):
    model = small_model()
    (tmp_path / "folder.zip").mkdir()
    with pytest.warns(UserWarning, match="is a folder"):
        model.save(tmp_path / "folder")
    model.save(str(tmp_path / "new" / "model"))
    model.save(tmp_path / "lr_0.1")
    with open(tmp_path / "file", "wb") as file:
        model.save(file)
    for name in ("folder.zip_2", "new/model", "new/model.zip", "lr_0.1", "file"):
        assert np.array_equal(weights_of(PPOVariant.load(tmp_path / name)), weights_of(model))


def test_saving_again_keeps_links_and_permissions(path, tmp_path):
    small_model().save(path)
    path.chmod(0o600)
    (tmp_path / "latest.zip").symlink_to(path)
    small_model().learn(64).save(tmp_path / "latest.zip")
    assert (PPOVariant.load(path).num_timesteps, path.stat().st_mode & 0o777) == (64, 0o600)


def test_files_that_cannot_be_read_say_why(path):
    with pytest.raises(FileNotFoundError):
        PPOVariant.load(path)
    small_model().save(path)
    with pytest.raises(ValueError, match="damaged, or is not a saved model"):
        PPOVariant.load(io.BytesIO(path.read_bytes()[:5000]))
    rewrite_member(path, "ppo_variant.json", lambda state: state | {"format_version": 99})
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        PPOVariant.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(ValueError, match="not a saved model"):
        PPOVariant.load(path)


@pytest.mark.skipif(bool(find_spec("gym")), reason="OpenAI Gym is installed")
def test_a_file_that_needs_openai_gym_says_so():
    with pytest.raises(ValueError, match="was saved with OpenAI Gym"):
        PPOVariant.load(next(ROOT.glob("tests/data/zoo_run_sb3_1.0/*.zip")))


def test_format_1_still_opens():
    """The fixture was written once, by version 0.1.0, and must never be regenerated."""
    stored = Path(__file__).parents[1] / "data" / "model_format_1.zip"
    expected = json.loads(stored.with_suffix(".json").read_text())
    actions, _ = load_agent(stored).predict(np.array(expected["observations"]), deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], rtol=1e-5)
    logs = logs_of(PPOVariant.load(stored, "Pendulum-v1").learn(64, reset_num_timesteps=False))
    assert {key: logs[key] for key in expected["next_logs"]} == pytest.approx(expected["next_logs"])
