"""Exported policies act as ``load_agent`` does, in a process with neither torch nor SB3."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ppo_variants import (
    ConfigError,
    MaskablePPOVariant,
    MaskableRecurrentPPOVariant,
    PPOVariant,
    RecurrentPPOVariant,
    export,
    load_agent,
    train,
)
from tests.helpers import ACTION_SPACES, IMAGE, VECTOR, noise_env, run_python, small_model, toy_config
from tests.memory_envs import masked_env
from tests.model_cases import DISCRETE, build

REPLAY = """
import pickle, sys
import numpy as np
import onnxruntime

for path, steps in pickle.load(open(sys.argv[1], "rb")).items():
    session = onnxruntime.InferenceSession(path)
    outputs = [output.name for output in session.get_outputs()]
    kinds = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}
    carried = [x for x in session.get_inputs() if f"next_{x.name}" in outputs]
    state = {x.name: np.zeros([2, *x.shape[1:]], kinds[x.type]) for x in carried}
    for inputs, starts, expected in steps:
        for array in state.values():
            array[starts] = 0
        results = dict(zip(outputs, session.run(None, inputs | state)))
        assert results["action"].shape == expected.shape, path
        np.testing.assert_allclose(results["action"], expected, atol=2e-5, err_msg=path)
        state = {name: results[f"next_{name}"] for name in state}
assert not {"torch", "stable_baselines3"} & set(sys.modules)
"""
MIXED = spaces.Dict(position=VECTOR, mode=spaces.Discrete(3), dials=spaces.MultiDiscrete([2, 4]), camera=IMAGE)


def stacked(env):
    return VecFrameStack(VecNormalize(env, clip_obs=1.0), 3)


# The algorithm, the action and observation spaces, the wrappers, and further arguments.
CASES = {
    **{action: (PPOVariant, action, VECTOR, VecNormalize, {}) for action in ACTION_SPACES},
    "one_hot": (PPOVariant, spaces.Box(-1, 2, (2, 2)), spaces.Discrete(6), None, {}),
    "squashed": (
        PPOVariant,
        spaces.Box(2, 9, (2,)),
        VECTOR,
        None,
        {"use_sde": True, "policy_kwargs": {"squash_output": True}},
    ),
    "stacked": (PPOVariant, "box", VECTOR, stacked, {}),
    "dict": (
        PPOVariant,
        "box",
        MIXED,
        lambda env: VecNormalize(env, norm_obs_keys=["position"]),
        {"inputs": "MultiInput"},
    ),
    "cnn": (PPOVariant, "box", IMAGE, lambda env: VecFrameStack(env, 2), {"inputs": "Cnn"}),
    **{f"masked_{action}": (MaskablePPOVariant, action, VECTOR, None, {}) for action in DISCRETE},
    "lstm": (RecurrentPPOVariant, "box", VECTOR, stacked, {"policy_kwargs": {"n_lstm_layers": 2}}),
    **{f"masked_lstm_{action}": (MaskableRecurrentPPOVariant, action, VECTOR, None, {}) for action in DISCRETE},
}


def episodes_of(agent, env):
    steps, state = [], None
    observations, starts = env.reset(), np.ones(2, bool)
    for _ in range(30):
        masks = {"action_masks": np.array(env.env_method("action_masks"))} if agent.use_masking else {}
        actions, state = agent.predict(observations, state, starts, deterministic=True, **masks)
        named = dict(observations) if isinstance(observations, dict) else {"observation": observations}
        steps.append((named | masks, starts, actions))
        observations, _, starts, _ = env.step(actions)
    assert len({actions.tobytes() for *_, actions in steps}) > 1
    return steps


@pytest.mark.slow
def test_whole_episodes_without_torch(tmp_path):
    recordings = {}
    for name, (algorithm, action, observation, wrap, kwargs) in CASES.items():
        make_env = masked_env if "Maskable" in algorithm.__name__ else noise_env
        model = build(
            algorithm, env=(wrap or (lambda env: env))(make_env(action, observation)), n_epochs=1, **kwargs
        ).learn(64)
        model.policy.action_net.weight.data *= 50  # so that actions vary, and reach their bounds
        model.save(tmp_path / name)
        steps = episodes_of(load_agent(tmp_path / name), make_env(action, observation))
        recordings[str(export(tmp_path / f"{name}.zip").path)] = steps
    DQN("MlpPolicy", noise_env(), buffer_size=10, seed=0).save(tmp_path / "dqn")
    recordings[str(export(tmp_path / "dqn.zip").path)] = episodes_of(load_agent(tmp_path / "dqn"), noise_env())
    (tmp_path / "steps.pkl").write_bytes(pickle.dumps(recordings))
    run_python(REPLAY, tmp_path / "steps.pkl")


def test_the_command_lists_what_it_left_out(cli):
    train(toy_config(env_wrapper="tests.toy_envs.Signs", normalize=True), "run")
    status, out, _ = cli("export", "run", "--load-best")
    assert status == 0
    assert [
        x for x in ("run/best_model.onnx", "observation: float32 (batch, 2)", ": tests.toy_envs.Signs") if x not in out
    ] == []


def test_it_replaces_its_own_file_and_no_other(tmp_path):
    small_model().save(model := tmp_path / "model.zip")
    assert export(model).path == export(model).path
    notes = tmp_path / "notes.onnx"
    notes.write_text("mine")
    for taken in (notes, model):
        before = taken.read_bytes()
        with pytest.raises(ConfigError, match="left as it is"):
            export(model, taken)
        assert taken.read_bytes() == before
