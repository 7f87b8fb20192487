"""Zips that version 0.1.0 wrote open whole and go on training. They must never be written again.

``expected.json`` holds what 0.1.0 itself did with each: its agent's actions, and one more update on the torch engine.
"""

import json
import sys

import numpy as np
import pytest

from sb3_ppo_variants import (
    MaskablePPOVariant,
    MaskableRecurrentPPOVariant,
    PPOVariant,
    RecurrentPPOVariant,
    load_agent,
)
from tests.helpers import ROOT, logs_of, noise_env, weights_of
from tests.memory_envs import masked_env

FOLDER = ROOT / "tests/data/models_0.1.0"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
# Each file's class, its actions, and the length of its masks.
MODELS = {
    "options": (PPOVariant, "box", 0),  # our tanh policy, a normaliser, every option and every extension
    "own_code": (PPOVariant, "discrete", 0),  # a user's objective and auxiliary loss, and a stray key in net_arch
    "subclasses": (PPOVariant, "box", 0),  # a user's subclasses of our objectives and extensions
    "maskable": (MaskablePPOVariant, "multi_discrete", 24),
    "recurrent": (RecurrentPPOVariant, "box", 0),
    "maskable_recurrent": (MaskableRecurrentPPOVariant, "multi_binary", 6),  # our policy and our buffer
}


@pytest.mark.parametrize("name", MODELS)
def test_the_agent_acts_as_it_did(name):
    masks = np.ones((2, MODELS[name][2]), bool) if MODELS[name][2] else None
    observations = np.linspace(-1, 2, 10, dtype=np.float32).reshape(2, 5)
    actions, _ = load_agent(FOLDER / name, "cpu").predict(observations, deterministic=True, action_masks=masks)
    np.testing.assert_allclose(actions, EXPECTED[name]["actions"], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_training_goes_on_as_it_did(name, tmp_path):
    if name == "own_code" and sys.version_info[:2] != (3, 11):
        pytest.skip("the file holds Python 3.11's bytecode")
    algorithm, action, masked = MODELS[name]
    make_env = masked_env if masked else noise_env
    model = algorithm.load(FOLDER / name, make_env(action), "cpu", engine="torch").learn(32, reset_num_timesteps=False)
    assert logs_of(model) == pytest.approx(EXPECTED[name]["next_logs"], rel=1e-3, abs=1e-6)
    assert np.linalg.norm(weights_of(model)) == pytest.approx(EXPECTED[name]["next_weights_norm"], rel=1e-6)

    model.save(tmp_path / "again")
    again = algorithm.load(tmp_path / "again", make_env(action), "cpu", engine="auto")
    assert again.learn(32, reset_num_timesteps=False).num_timesteps == 128
