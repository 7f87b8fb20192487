"""Tiny environments over every space, and ways to compare models."""

import copy
import os
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from sb3_ppo_variants import PPOVariant, load_config

VECTOR = spaces.Box(-2, 3, (5,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
ACTION_SPACES = {
    "box": spaces.Box(-1, 1, (3,)),
    "discrete": spaces.Discrete(4),
    "multi_discrete": spaces.MultiDiscrete([3, 2, 19]),
    "multi_binary": spaces.MultiBinary(3),
}
OBJECTIVES = ["clip", "fixed_kl", "adaptive_kl", "unclipped"]
LATER_OBJECTIVES = ["reverse_kl", "clip_kl", "dual_clip", "asymmetric_clip", "spo"]
SMALL = {"n_steps": 32, "batch_size": 16, "n_epochs": 3, "seed": 0, "device": "cpu"}
# Large enough that the fused engine gives the critic to a second thread, if torch may use two.
TWO_THREADS = {"batch_size": 64, "policy_kwargs": {"net_arch": [368, 368], "ortho_init": False}}


class NoiseEnv(gym.Env):
    """Random observations and rewards. Episodes end by termination or by time-out."""

    def __init__(self, action_space=ACTION_SPACES["discrete"], observation_space=VECTOR):
        self.action_space = copy.deepcopy(action_space)
        self.observation_space = copy.deepcopy(observation_space)
        self._source = copy.deepcopy(observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self._source.seed(seed)
        self.age = 0
        return self._source.sample(), {}

    def step(self, action):
        self.age += 1
        reward = self.np_random.normal() + 0.1 * float(np.sum(action))
        return self._source.sample(), reward, bool(self.np_random.random() < 0.08), self.age >= 9, {}


def noise_env(action="discrete", observation=VECTOR, n_envs=2):
    action_space = ACTION_SPACES[action] if isinstance(action, str) else action
    return make_vec_env(lambda: NoiseEnv(action_space, observation), n_envs, seed=0)


class OwnBuffer(RolloutBuffer):
    pass


def small_model(env=None, policy="MlpPolicy", algorithm=PPOVariant, **kwargs):
    return algorithm(policy, noise_env() if env is None else env, **{**SMALL, **copy.deepcopy(kwargs)})


def collect(model):
    """Fill the model's buffer without updating."""
    _, callback = model._setup_learn(10 * model.n_steps * model.n_envs)
    assert model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return model


def copy_rollout(source, target):
    """Give ``target`` the weights, optimizer state and rollout of ``source``."""
    target.set_parameters(copy.deepcopy(source.get_parameters()))
    for name in ("observations", "actions", "values", "log_probs", "advantages", "returns", "full", "generator_ready"):
        setattr(target.rollout_buffer, name, copy.deepcopy(getattr(source.rollout_buffer, name)))
    target.rollout_buffer.rewards = source.rollout_buffer.rewards.copy()
    target.rollout_buffer.episode_starts = source.rollout_buffer.episode_starts.copy()
    if isinstance(target, PPOVariant):
        target.trainer.rollout_ends = source.trainer.rollout_ends if isinstance(source, PPOVariant) else None
    target.set_logger(Logger(None, []))


def update(model, order_seed=1):
    """One update in a known minibatch order. Returns its logs."""
    np.random.seed(order_seed)
    model.train()
    return logs_of(model)


def logs_of(model):
    return {key: value for key, value in model.logger.name_to_value.items() if key.startswith("train/")}


def state_of(model):
    """A copy of the weights and the optimizer's state."""
    parameters = model.get_parameters()
    return copy.deepcopy({"weights": parameters["policy"], "optimizer": parameters["policy.optimizer"]["state"]})


def assert_same_training_state(actual, expected, rtol=1e-4, atol=2e-6):
    a, b = state_of(actual), state_of(expected)
    th.testing.assert_close(a["weights"], b["weights"], rtol=rtol, atol=atol, check_device=False)
    assert a["optimizer"].keys() == b["optimizer"].keys()
    for index, moments in b["optimizer"].items():
        assert a["optimizer"][index].keys() == moments.keys()
        for name, tensor in moments.items():
            # Second moments are tiny, so each tensor is judged against its own scale.
            scale = float(tensor.abs().max())
            th.testing.assert_close(
                a["optimizer"][index][name], tensor, rtol=rtol, atol=rtol * scale, check_device=False
            )


def assert_identical(actual, expected):
    assert_same_training_state(actual, expected, rtol=0, atol=0)


def weights_of(model):
    return model.policy.parameters_to_vector().copy()


class Calls(BaseCallback):
    """Runs the given functions of the callback itself. ``on_step`` stops training by returning False."""

    def __init__(self, on_step=None, on_rollout_start=None, on_rollout_end=None):
        super().__init__()
        self.functions = [function or (lambda _: None) for function in (on_step, on_rollout_start, on_rollout_end)]

    def _on_step(self):
        return self.functions[0](self) is not False

    def _on_rollout_start(self):
        self.functions[1](self)

    def _on_rollout_end(self):
        self.functions[2](self)


def run_python(code, *args, **kwargs):
    result = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stderr
    return result


ROOT = Path(__file__).parent.parent
TOY = {
    "gym_packages": ["tests.toy_envs"],
    "n_timesteps": 640,
    "n_steps": 64,
    "batch_size": 32,
    "n_epochs": 2,
    "seed": 0,
}


def toy_config(env_id="Toy-v0", **overrides):
    settings = (
        TOY
        if overrides.get("algo", "ppo").startswith("ppo")
        else {key: TOY[key] for key in ("gym_packages", "n_timesteps", "seed")}
    )
    return load_config(env_id, **settings | overrides)


def start_command(*args, **kwargs):
    """The real command in a process of its own."""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "sb3_ppo_variants", *map(str, args)], env=env, **pipes, **kwargs)


def torchrun(*args, **env):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])} | env
    return subprocess.Popen(
        [*launcher, *map(str, args)], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def zoo_configs():
    """Found without importing the Zoo, which patches Gymnasium for the whole process."""
    return Path(find_spec("rl_zoo3").origin).parent / "hyperparams"


def blocks(page, *languages):
    """The fenced blocks of a page of the manual."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages or not languages]


def files(page):
    """A block that is a file has its name on its first line."""
    return {re.match(r"# (\S+)\n", text)[1]: text for text in blocks(page, "py", "yaml")}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
