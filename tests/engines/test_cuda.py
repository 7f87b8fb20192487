"""The torch engine on a GPU. Skipped without one."""

import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ppo_variants import MaskablePPOVariant, NonFiniteError, PPOVariant, RecurrentPPOVariant, load_agent
from sb3_ppo_variants.engines.eager import graphs
from sb3_ppo_variants.training.ranks import Ranks
from tests.helpers import (
    ACTION_SPACES,
    IMAGE,
    LATER_OBJECTIVES,
    OBJECTIVES,
    VECTOR,
    Calls,
    assert_identical,
    assert_same_training_state,
    collect,
    copy_rollout,
    noise_env,
    small_model,
    update,
)
from tests.model_cases import (
    DISCRETE,
    FAST,
    FORMS,
    MIXED,
    OTHER_MODELS,
    RECURRENT_CASES,
    WHOLE_RUNS,
    build,
    check_same_updates,
)
from tests.rank_script import check_averaged_gradient, check_whole_run, what_ranks_saw

pytestmark = [
    pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:.*(on the GPU|clipped|mini-batch)"),
]


@pytest.fixture
def float32_cudnn(monkeypatch):
    """The tolerances are float32's."""
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("case", WHOLE_RUNS)
def test_a_whole_run_matches_sb3(case, float32_cudnn):
    make_env, kwargs = WHOLE_RUNS[case]
    theirs = small_model(make_env(), algorithm=PPO, device="cuda", **kwargs).learn(192)
    assert_same_training_state(small_model(make_env(), device="cuda", **kwargs).learn(192), theirs)


@pytest.mark.parametrize("action", ACTION_SPACES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_update_matches_the_fused_engines(objective, action):
    kwargs = {
        "objective": objective,
        "learning_rate": 3e-3,
        "ent_coef": 0.05,
        "clip_range_vf": 0.1,
        "vf_clip_mode": "max",
    }
    gpu, cpu = (small_model(noise_env(action), device=device, **kwargs) for device in ("cuda", "cpu"))
    assert (gpu.active_engine, cpu.active_engine) == ("torch", "fused")
    copy_rollout(collect(gpu), cpu)
    assert update(gpu) == pytest.approx(update(cpu), rel=1e-4, abs=1e-6)
    assert_same_training_state(gpu, cpu)


def test_auto_picks_the_cpu_for_a_stock_mlp_only(tmp_path):
    for policy, observation, expected in [("MlpPolicy", VECTOR, "cpu"), ("CnnPolicy", IMAGE, "cuda")]:
        model = small_model(noise_env(observation=observation), policy, device="auto").learn(64)
        model.save(tmp_path / "model")
        loaded = PPOVariant.load(tmp_path / "model", noise_env(observation=observation)).learn(64)
        assert model.device.type == loaded.device.type == loaded.policy.device.type == expected


def count_syncs(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        th.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            th.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("action", ACTION_SPACES)
@pytest.mark.parametrize("objective", ["clip", "adaptive_kl"])
def test_a_minibatch_has_one_host_sync(objective, action):
    model = small_model(noise_env(action), objective=objective, device="cuda").learn(64)
    three_epochs = count_syncs(model.train)
    model.n_epochs += 1
    assert count_syncs(model.train) - three_epochs == 4


def test_callbacks_get_tensors_on_the_device():
    devices = set()
    look = Calls(lambda callback: devices.update(callback.locals[key].device.type for key in ("values", "obs_tensor")))
    watched = small_model(device="cuda").learn(128, look)
    assert devices == {"cuda"}
    assert_identical(watched, small_model(device="cuda").learn(128))


@pytest.mark.parametrize("action", ACTION_SPACES)
def test_a_broken_policy_leaves_the_device_usable(action, tmp_path):
    model = small_model(noise_env(action), device="cuda")
    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(NonFiniteError, match="policy output"):
        model.learn(64)
    model.save(tmp_path / "model")


def test_resuming_is_exact_and_the_file_opens_on_the_cpu(tmp_path):
    def start():
        env = VecNormalize(noise_env("box", spaces.Dict(a=VECTOR)))
        return small_model(env, "MultiInputPolicy", device="cuda", objective="adaptive_kl")

    first = start().learn(128)
    first.save(tmp_path / "model")
    resumed = PPOVariant.load(tmp_path / "model", first.env, "cuda", force_reset=False).learn(
        128, reset_num_timesteps=False
    )
    assert_identical(resumed, start().learn(256))
    assert load_agent(tmp_path / "model", "cpu").predict({"a": np.zeros(5)})[0].shape == (3,)


@pytest.mark.parametrize(
    ("theirs", "ours", "kwargs"),
    [
        *((RecurrentPPO, RecurrentPPOVariant, case) for case in RECURRENT_CASES.values()),
        *((MaskablePPO, MaskablePPOVariant, {"action": action}) for action in DISCRETE),
    ],
)
def test_a_whole_run_matches_contrib(theirs, ours, kwargs, float32_cudnn):
    expected = build(theirs, device="cuda", **kwargs).learn(192)
    assert_same_training_state(build(ours, device="cuda", **kwargs).learn(192), expected)


@pytest.mark.parametrize("action", DISCRETE)
@pytest.mark.parametrize("form", FORMS)
def test_masked_and_recurrent_kl_updates_match_the_cpus(form, action, monkeypatch):
    # cuDNN's LSTM rounds otherwise than the CPU's. The test above holds it against contrib on the same device.
    monkeypatch.setattr(th.backends.cudnn, "enabled", False)
    kwargs = {"objective": "adaptive_kl", **FAST}
    check_same_updates(*(build(form, action, device=device, **kwargs) for device in ("cuda", "cpu")))


@pytest.fixture
def replays(monkeypatch):
    """Grows by one with each replay."""
    names, call = [], graphs.Replay.__call__
    monkeypatch.setattr(graphs.Replay, "__call__", lambda self, inputs: names.append(id(self)) or call(self, inputs))
    return names


@pytest.mark.parametrize(
    ("action", "observation", "policy"),
    [
        *((action, VECTOR, "MlpPolicy") for action in ACTION_SPACES),
        ("discrete", IMAGE, "CnnPolicy"),
        ("box", spaces.Dict(a=VECTOR, b=IMAGE), "MultiInputPolicy"),
    ],
)
def test_a_whole_run_in_cuda_graphs_matches_sb3(action, observation, policy, float32_cudnn, replays):
    kwargs = {
        "device": "cuda",
        "n_epochs": 8,
        "ent_coef": 0.01,
        "learning_rate": 1e-4 if policy == "MlpPolicy" else 1e-6,
    }
    theirs = small_model(noise_env(action, observation), policy, PPO, **kwargs).learn(128)
    ours = small_model(noise_env(action, observation), policy, **kwargs).learn(128)
    assert len(replays) == 2 * (32 + 32)
    assert_same_training_state(ours, theirs)


@pytest.mark.parametrize("case", [*OTHER_MODELS, *LATER_OBJECTIVES, "adaptive_kl"])
def test_long_updates_match_the_fused_engines(case):
    kwargs = {"n_epochs": 16, "batch_size": 24} | OTHER_MODELS.get(case, {"objective": case})
    gpu, cpu = (
        small_model(noise_env("box", MIXED if case == "dict" else VECTOR), device=device, **kwargs)
        for device in ("cuda", "cpu")
    )
    for _ in range(2):
        copy_rollout(collect(gpu), cpu)
        assert update(gpu) == pytest.approx(update(cpu), rel=1e-4, abs=1e-6)
        assert_same_training_state(gpu, cpu)


def test_graphs_do_not_pile_up_in_memory():
    model = small_model(noise_env("box"), device="cuda", n_epochs=8).learn(64 * 5)
    before = th.cuda.memory_reserved()
    model.learn(64 * 50)
    assert th.cuda.memory_reserved() <= before + 2**25


def test_an_auxiliary_network_follows_the_model_between_devices(tmp_path):
    small_model(noise_env("box"), device="cuda", extensions=["q_assist", "averaged_reference"]).learn(64).save(
        tmp_path / "model"
    )
    for device in ("cpu", "cuda"):
        model = PPOVariant.load(tmp_path / "model", noise_env("box"), device).learn(64)
        assert model.extensions[0].parameters()[0].device.type == device


def test_two_ranks_train_one_policy(tmp_path):
    seen = what_ranks_saw(tmp_path, "cuda")
    check_averaged_gradient(*seen["one_step", "torch"])
    check_whole_run(*seen["whole_run", "torch"])


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_ranks_with_a_gpu_each_use_nccl_if_torch_has_it(backend, monkeypatch):
    if backend == "gloo":
        monkeypatch.setattr(th.distributed, "is_nccl_available", lambda: False)
    th.distributed.init_process_group("gloo", store=th.distributed.HashStore(), rank=0, world_size=1)
    try:
        ranks, tensor = Ranks(), th.arange(3.0, device="cuda")
        assert (ranks.average([tensor], [0.5]), tensor.tolist()) == ([0.5], [0, 1, 2])
        assert th.distributed.get_backend(ranks._on_gpus) == backend
    finally:
        th.distributed.destroy_process_group()
