"""One contender on one workload, in a process of its own, which ``speed.py`` drives a line at a time.

Each ``prepare`` builds a new agent and returns the function that trains it for some steps. Libraries are imported
where they are used: the peers' environment lacks our package, and RLtools cannot share a process with torch.
"""

import json
import os
import pkgutil
import resource
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from workloads import WORKLOADS, Workload

PEERS = ("sb3", "sbx", "rltools", "rejax")
DEFAULTS = {"n_envs": 1, "n_steps": 2048, "batch_size": 64, "n_epochs": 10}
Train = Callable[[int], Any]


def read_locals(locals_: dict[str, Any], globals_: dict[str, Any]) -> bool:
    return locals_["values"] is not None


def our_model(workload: Workload, **overrides: Any) -> Any:
    """On the env that a run builds."""
    from sb3_ppo_variants import load_config
    from sb3_ppo_variants.config import building, environments, yaml_io

    settings = workload.settings | workload.ours | overrides
    config = load_config(workload.env_id, yaml_io.SHIPPED / "defaults.yml", seed=0, device="cpu", **settings)
    return building.build_model(config, environments.build_env(config, config["n_envs"]))


def sb3_model(workload: Workload, algorithm: str = "stable_baselines3.PPO") -> Any:
    """On SB3's own vector env."""
    from stable_baselines3.common import env_util, vec_env

    settings = json.loads(json.dumps(workload.settings))
    options = {"vec_env_cls": vec_env.SubprocVecEnv} if settings.pop("vec_env", None) else {}
    if wrapper := settings.pop("env_wrapper", None):
        import ale_py  # noqa: F401

        options["wrapper_class"] = pkgutil.resolve_name(wrapper)
    env = env_util.make_vec_env(partial(gym.make, workload.env_id), settings.pop("n_envs", 1), seed=0, **options)
    env = vec_env.VecNormalize(env) if settings.pop("normalize", False) else env
    env = vec_env.VecFrameStack(env, stack) if (stack := settings.pop("frame_stack", 0)) else env
    if extractor := settings.get("policy_kwargs", {}).get("features_extractor_class"):
        settings["policy_kwargs"]["features_extractor_class"] = pkgutil.resolve_name(extractor)
    if "Lstm" in (policy := settings.pop("policy", "MlpPolicy")):
        algorithm = "sb3_contrib.RecurrentPPO"
    elif "mask" in workload.ours.get("algo", ""):
        algorithm = "sb3_contrib.MaskablePPO"
    return pkgutil.resolve_name(algorithm)(policy, env, seed=0, device="cpu", **settings)


def prepare_model(make: Callable[[Workload], Any], workload: Workload) -> Train:
    if workload.slow_reset:
        return partial(make(workload).learn(0).learn, reset_num_timesteps=False)
    return partial(make(workload).learn, callback=read_locals if workload.watched else None)


@cache
def sbx_model(name: str) -> Any:
    """Kept, since a new one would be compiled again."""
    return sb3_model(WORKLOADS[name], "sbx.PPO")


@cache
def rltools_module(name: str) -> Any:
    import rltools

    workload = WORKLOADS[name]
    sizes = DEFAULTS | workload.settings
    return rltools.PPO(
        lambda: for_rltools(gym.make(workload.env_id)),
        interface_name=name,
        enable_evaluation=False,
        TOTAL_STEP_LIMIT=10**9,
        N_ENVIRONMENTS=sizes["n_envs"],
        ON_POLICY_RUNNER_STEPS_PER_ENV=sizes["n_steps"],
        BATCH_SIZE=sizes["batch_size"],
        N_EPOCHS=sizes["n_epochs"],
        ACTOR_ACTIVATION_FUNCTION="TANH",
        CRITIC_ACTIVATION_FUNCTION="TANH",
        INITIAL_ACTION_STD=1.0,
        ACTION_ENTROPY_COEFFICIENT=0.0,
        OPTIMIZER_ALPHA=3e-4,
    )


def for_rltools(env: gym.Env) -> gym.Env:
    """It insists on these bounds. Declaring them spares it the cost of a rescaling wrapper."""
    env.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)
    env.reset(seed=0)
    return env


@cache
def rejax_iteration(name: str) -> tuple[Any, Any]:
    import jax
    import rejax

    workload = WORKLOADS[name]
    sizes = DEFAULTS | workload.settings
    algorithm = rejax.PPO.create(
        env=workload.env_id,
        num_envs=sizes["n_envs"],
        num_steps=sizes["n_steps"],
        num_epochs=sizes["n_epochs"],
        num_minibatches=sizes["n_envs"] * sizes["n_steps"] // sizes["batch_size"],
        learning_rate=3e-4,
        ent_coef=0.0,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh"},
    )
    loop = jax.jit(lambda state, count: jax.lax.fori_loop(0, count, lambda _, s: algorithm.train_iteration(s), state))
    return algorithm.init_state(jax.random.PRNGKey(0)), lambda *args: jax.block_until_ready(loop(*args))


def prepare(contender: str, name: str) -> Train:
    workload = WORKLOADS[name]
    sizes = DEFAULTS | workload.settings

    def iterations(steps: int) -> int:
        return -(-steps // (sizes["n_envs"] * sizes["n_steps"]))

    if contender == "rltools":
        state = rltools_module(name).State(0)
        return lambda steps: [state.step() for _ in range(iterations(steps))]
    if contender == "rejax":
        state, loop = rejax_iteration(name)
        return lambda steps: loop(state, iterations(steps))
    if contender == "sbx":
        return sbx_model(name).learn
    if contender == "sb3":
        return prepare_model(sb3_model, workload)
    return prepare_model(partial(our_model, objective="clip" if contender == "ours" else contender), workload)


def bare_env_microseconds(workload: Workload) -> float:
    """Under random actions, and without a vector env unless it is EnvPool."""
    import numpy as np

    from sb3_ppo_variants import EnvPoolVecEnv

    if workload.ours.get("vec_env") == "envpool":
        n_envs = workload.settings["n_envs"]
        env = EnvPoolVecEnv(workload.env_id, n_envs).simulator
        actions = [np.array([env.action_space.sample() for _ in range(n_envs)]) for _ in range(300)]
    else:
        n_envs, env = 1, gym.make(workload.env_id)
        if wrapper := workload.settings.get("env_wrapper"):
            env = pkgutil.resolve_name(wrapper)(env)
        actions = [env.action_space.sample() for _ in range(300 if wrapper else 3000)]
    env.reset()
    started = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if n_envs == 1 and (terminated or truncated):
            env.reset()
    return (time.perf_counter() - started) / (len(actions) * n_envs) * 1e6


def use_threads(count: int, cores: list[int], contender: str) -> None:
    if contender in ("sbx", "rejax"):  # JAX has no setting for it
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), cores[:count])
    elif contender != "rltools":  # whose MKL reads MKL_NUM_THREADS as it starts
        import torch

        torch.set_num_threads(count)


def serve(contender: str, name: str) -> None:
    """For each line with threads and steps, answer with a line of figures."""
    assert not {"torch", "sb3_ppo_variants"} & sys.modules.keys(), "imported before the contender is known"
    if contender in PEERS:
        sys.modules["sb3_ppo_variants"] = None  # so that importing it fails, in any environment
    answers, cores = os.fdopen(os.dup(1), "w"), sorted(os.sched_getaffinity(0))
    os.dup2(2, 1)  # the libraries print
    for line in sys.stdin:
        threads, steps = json.loads(line)
        use_threads(threads, cores, contender)
        if steps:
            train = prepare(contender, name)
            started = time.perf_counter()
            train(steps)
            figure = time.perf_counter() - started
        else:
            figure = bare_env_microseconds(WORKLOADS[name])
        print(json.dumps([figure, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
