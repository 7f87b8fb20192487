"""Each class with each policy, kind of space and objective, trained for an update."""

from itertools import cycle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import sb3_ppo_variants
from sb3_ppo_variants.objectives import OBJECTIVES
from tests.helpers import ACTION_SPACES, IMAGE, VECTOR, NoiseEnv, small_model, weights_of
from tests.memory_envs import MaskedNoiseEnv

BOTH, CONTINUOUS, DISCRETE = ["continuous", "discrete"], ["continuous"], ["discrete"]
# Class, policy, observations, actions, and the engine under a built-in objective.
ROWS = [
    ("PPOVariant", "MlpPolicy", "Plain", BOTH, "fused"),
    ("PPOVariant", "MultiInputPolicy", "Dict", BOTH, "fused"),
    ("PPOVariant", "CnnPolicy", "Image", BOTH, "torch"),
    ("PPOVariant", "MultiInputPolicy", "Dict with images", BOTH, "torch"),
    ("PPOVariant", "MlpTanhPolicy", "Plain", CONTINUOUS, "fused"),
    ("PPOVariant", "MultiInputTanhPolicy", "Dict", CONTINUOUS, "fused"),
    ("PPOVariant", "CnnTanhPolicy", "Image", CONTINUOUS, "torch"),
    ("MaskablePPOVariant", "MlpPolicy", "Plain", DISCRETE, "fused"),
    ("MaskablePPOVariant", "MultiInputPolicy", "Dict", DISCRETE, "fused"),
    ("MaskablePPOVariant", "CnnPolicy", "Image", DISCRETE, "torch"),
    *(
        (form, f"{inputs}LstmPolicy", observations, actions, "torch")
        for form, actions in [("RecurrentPPOVariant", BOTH), ("MaskableRecurrentPPOVariant", DISCRETE)]
        for inputs, observations in [("Mlp", "Plain"), ("MultiInput", "Dict"), ("Cnn", "Image")]
    ),
]
PLAIN = [VECTOR, spaces.Discrete(5), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(4)]
OBSERVATIONS = {
    "Plain": PLAIN,
    "Dict": [spaces.Dict(dict(zip("abcd", PLAIN, strict=True)))],
    "Image": [IMAGE],
    "Dict with images": [spaces.Dict(a=VECTOR, b=IMAGE)],
}
# Each with whether to use gSDE.
ACTIONS = {
    "continuous": [(ACTION_SPACES["box"], False), (ACTION_SPACES["box"], True)],
    "discrete": [(ACTION_SPACES[name], False) for name in ("discrete", "multi_discrete", "multi_binary")],
}


class OwnObjective(sb3_ppo_variants.Objective):
    needs_kl = True

    def loss(self, ratio, advantage, kl):
        return kl - ratio * advantage


def build(form, policy, observations, actions, use_sde, **kwargs):
    masked = "Maskable" in form and not isinstance(actions, spaces.Box)
    env = make_vec_env(lambda: (MaskedNoiseEnv if masked else NoiseEnv)(actions, observations), seed=0)
    kwargs |= {"use_sde": True} if use_sde else {}
    kwargs["policy_kwargs"] = {"ortho_init": False} | ({"lstm_hidden_size": 8} if "Lstm" in policy else {})
    return small_model(env, policy, getattr(sb3_ppo_variants, form), n_steps=8, batch_size=8, n_epochs=2, **kwargs)


def test_the_table_has_each_class_and_policy():
    forms = [name for name in dir(sb3_ppo_variants) if name.endswith("PPOVariant")]
    offered = {(form, policy) for form in forms for policy in getattr(sb3_ppo_variants, form).policy_aliases}
    assert {tuple(row[:2]) for row in ROWS} == offered


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(row[:3]))
def test_a_row_trains_under_each_objective(row):
    form, policy, observations, kinds, engine = row
    cases = zip(
        [*OBJECTIVES, OwnObjective()],
        cycle(OBSERVATIONS[observations]),
        cycle([each for kind in kinds for each in ACTIONS[kind]]),
        cycle([{}, {"clip_range_vf": 100}, {"clip_range_vf": 100, "vf_clip_mode": "max"}, {}]),
    )
    for objective, observation_space, action, clipping in cases:
        model = build(form, policy, observation_space, *action, objective=objective, **clipping)
        before = weights_of(model)
        after = weights_of(model.learn(8))
        assert model.active_engine == (engine if isinstance(objective, str) else "torch")
        assert np.isfinite(after).all()
        assert not np.array_equal(before, after)

    for kind in ACTIONS.keys() - kinds:
        with pytest.raises(ValueError, match=r"needs? .* actions"):
            build(form, policy, OBSERVATIONS[observations][0], *ACTIONS[kind][0])


def test_an_lstm_over_multi_discrete_observations_loads_as_an_agent(tmp_path):
    """sb3-contrib cannot build this policy by itself."""
    model = build("RecurrentPPOVariant", "MlpLstmPolicy", PLAIN[2], ACTION_SPACES["box"], False).learn(8)
    model.save(tmp_path / "model")
    agent, observation = sb3_ppo_variants.load_agent(tmp_path / "model"), np.array([1, 2])
    assert agent.policy.observation_space.nvec.dtype == np.int64
    np.testing.assert_array_equal(*(each.predict(observation, deterministic=True)[0] for each in (agent, model)))
