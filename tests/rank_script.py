"""What two ranks do under torchrun, and how to judge it. Each rank leaves what it saw in a file."""

import os
import pickle
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ppo_variants.engines.fused.kernels import adam
from tests.helpers import TWO_THREADS, Calls, logs_of, noise_env, small_model, torchrun, weights_of

RANK = int(os.environ.get("RANK", 0))
ONE_STEP = {"batch_size": None, "n_epochs": 1, "max_grad_norm": None, "normalize_advantage": False, "ent_coef": 0.1}
EVERYTHING = {
    "objective": "adaptive_kl",
    "learning_rate": 1e-2,
    "target_kl": 0.004,
    "critic_epochs": 4,
    "standardize_returns": True,
}


def one_step(engine, device):
    model = small_model(noise_env("box"), engine=engine, device=device, **ONE_STEP).learn(128)
    return {"buffer": vars(model.rollout_buffer), "gradients": [p.grad.cpu() for p in model.policy.parameters()]}


def whole_run(engine, device):
    extensions = ["averaged_reference", "kl_adaptive_lr", "gradient_noise", "parameter_noise"] + ["q_assist"] * (
        engine == "torch"
    )
    env, raw = VecNormalize(noise_env("box")), []
    # Unseeded, so that the ranks begin with different weights and the same env seeds.
    model = small_model(env, engine=engine, device=device, seed=None, extensions=extensions, **EVERYTHING)
    model.learn(512, Calls(lambda _: raw.append(env.get_original_obs())))
    return {
        "weights": weights_of(model),
        "extensions": [each.state_dict() for each in model.extensions],
        "kl_coef": model.objective.kl_coef,
        "n_updates": model._n_updates,
        "kl": logs_of(model)["train/kl"],
        "steps": model.num_timesteps,
        "moments": vars(env.obs_rms),
        "raw": np.concatenate(raw),
    }


def local(tau, **kwargs):
    model = small_model(extensions={"local_updates": {"tau": tau}}, learning_rate=1e-2, **kwargs).learn(128)
    return {"weights": weights_of(model), "n_updates": model._n_updates}


def local_on_two_threads():
    """The critic's last step is slow, so that averaging the weights would overtake it if nothing waited."""
    step, delayed = adam.step, []

    def slow_step(*args):
        if threading.current_thread() is not threading.main_thread():
            delayed.append(time.sleep(0.3))
        step(*args)

    th.set_num_threads(2)
    with mock.patch.object(adam, "step", slow_step):
        weights = local(1, **TWO_THREADS, n_epochs=1)["weights"]
    th.set_num_threads(1)
    return weights, len(delayed)


def stopped():
    model = small_model().learn(1000, Calls(lambda callback: RANK == 0 or callback.n_calls < 40))
    steps = model.num_timesteps
    return steps, weights_of(model.learn(128, reset_num_timesteps=False))


def failing(fault, **kwargs):
    def spoil(callback):
        if RANK == 1 and fault == "returns":
            callback.model.rollout_buffer.returns[:] = np.nan

    def spoil_step(callback):
        if RANK == 1 and fault == "reward":
            callback.locals["rewards"][0] = np.nan
        if RANK == 1 and fault == "exception":
            raise KeyError("the simulator broke")

    model = small_model(n_steps=32 + 32 * RANK * (fault == "unlike"), **kwargs)
    try:
        model.learn(128, Calls(spoil_step, on_rollout_end=spoil))
    except Exception as error:
        return repr(error), np.isfinite(weights_of(model)).all()


def writes(folder):
    own = folder / f"by_{RANK}"
    callback = EvalCallback(
        noise_env(n_envs=1), eval_freq=16, n_eval_episodes=1, log_path=own, best_model_save_path=own, verbose=0
    )
    small_model(tensorboard_log=str(own)).learn(128, [callback]).save(own / "model")
    return sorted({path.suffix for path in own.rglob("*") if path.is_file()} & {".zip", ".npz"}), len(
        list(own.rglob("events*"))
    )


def what_ranks_saw(folder, device):
    job = torchrun("-m", "tests.rank_script", folder, device)
    _, errors = job.communicate(timeout=300)
    assert job.returncode == 0, errors
    first, second = (pickle.loads((folder / f"{rank}.pkl").read_bytes()) for rank in (0, 1))
    return {case: (first[case], second[case]) for case in first}


def check_averaged_gradient(first, second):
    alone = small_model(noise_env("box", n_envs=4), engine="torch", **ONE_STEP)
    for name in ("observations", "actions", "values", "log_probs", "advantages", "returns"):
        setattr(alone.rollout_buffer, name, np.concatenate([first["buffer"][name], second["buffer"][name]]))
    alone.rollout_buffer.full = alone.rollout_buffer.generator_ready = True
    alone.set_logger(Logger(None, []))
    alone.train()
    assert not np.allclose(first["buffer"]["observations"], second["buffer"]["observations"])
    th.testing.assert_close(first["gradients"], [p.grad for p in alone.policy.parameters()], rtol=1e-4, atol=1e-6)


def check_whole_run(first, second):
    raw = np.concatenate([first.pop("raw"), second.pop("raw")])
    np.testing.assert_equal(first, second)
    assert len(np.unique(raw, axis=0)) == first["steps"] == 512
    assert first["n_updates"] < 4 * 3
    assert first["kl_coef"] != 1
    # The statistics also hold each env's first observation.
    assert first["moments"]["count"] == pytest.approx(516, abs=1e-3)
    np.testing.assert_allclose(
        [first["moments"]["mean"], first["moments"]["var"]], [raw.mean(0), raw.var(0)], atol=0.04
    )


if __name__ == "__main__":
    th.set_num_threads(1)
    folder, device = Path(sys.argv[1]), sys.argv[2]
    engines = ["torch", "fused"] if device == "cpu" else ["torch"]
    seen = {(case.__name__, engine): case(engine, device) for case in (one_step, whole_run) for engine in engines}
    if device == "cpu":
        seen |= {("local", tau): local(tau) for tau in (1e-9, 0.5, 1)}
        seen |= {("failing", fault): failing(fault) for fault in ("reward", "returns", "exception", "unlike")}
        seen["failing", "alone"] = failing("returns", extensions="local_updates")
        seen |= {"local stop": local(1, target_kl=0.01, n_epochs=20), "stopped": stopped(), "writes": writes(folder)}
        seen["two threads"] = local_on_two_threads()
    (folder / f"{RANK}.pkl").write_bytes(pickle.dumps(seen))
