"""An agent does to observations what training's wrappers did, or is refused."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage

from sb3_ppo_variants import Agent, ConfigError, PPOVariant, export, load_agent
from sb3_ppo_variants.envs.preprocessing import STAGES, Stage
from tests.helpers import IMAGE, VECTOR, small_model
from tests.preprocessing_cases import OFF_CENTRE, RAW, Doubled, act, episode_actions, frozen, raw_env


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


MIXED = spaces.Dict(position=OFF_CENTRE, mode=spaces.Discrete(3), camera=IMAGE)
PIPELINES = {
    "none": ("MlpPolicy", VECTOR, lambda env: env),
    "rewards only": ("MlpPolicy", spaces.Discrete(5), lambda env: VecNormalize(env, norm_obs=False)),
    "stack": ("MlpPolicy", OFF_CENTRE, lambda env: VecFrameStack(env, 3)),
    "stack outside": ("MlpPolicy", OFF_CENTRE, lambda env: VecFrameStack(VecNormalize(env), 3)),
    "two stacks": ("MlpPolicy", OFF_CENTRE, lambda env: VecFrameStack(VecFrameStack(env, 2), 3)),
    "integers": ("MlpPolicy", spaces.Box(0, 9, (3,), np.int32), lambda env: VecFrameStack(VecNormalize(env), 2)),
    "stack inside": ("MlpPolicy", OFF_CENTRE, lambda env: VecMonitor(VecNormalize(VecFrameStack(env, 3)))),
    "two": ("MlpPolicy", OFF_CENTRE, lambda env: VecNormalize(VecNormalize(env, norm_reward=False), norm_obs=False)),
    "images": ("CnnPolicy", IMAGE, lambda env: VecFrameStack(VecNormalize(env, norm_obs=False), 2)),
    "normalised images": ("MlpPolicy", IMAGE, VecNormalize),
    "transposed first": ("MlpPolicy", IMAGE, lambda env: VecNormalize(VecTransposeImage(env))),
    "dict": ("MultiInputPolicy", MIXED, lambda env: VecNormalize(env, norm_obs_keys=["position"])),
    "stacked dict": (
        "MultiInputPolicy",
        spaces.Dict(position=OFF_CENTRE, camera=IMAGE),
        lambda env: VecFrameStack(VecNormalize(env), 2, {"position": "first", "camera": "last"}),
    ),
}


@pytest.mark.filterwarnings("ignore:The environment is already wrapped with a `Monitor`")
@pytest.mark.parametrize("case", PIPELINES)
def test_whole_episodes_match_the_training_wrappers(case, path):
    policy, observation, wrap = PIPELINES[case]
    model = small_model(wrap(raw_env(observation)), policy).learn(64)
    model.save(path)
    expected = episode_actions(model, frozen(model.env))
    np.testing.assert_array_equal(episode_actions(load_agent(path, "cpu"), raw_env(observation)), expected)
    if model.get_vec_normalize_env():
        loaded = PPOVariant.load(path, raw_env(observation), "cpu")
        np.testing.assert_array_equal(episode_actions(loaded, frozen(loaded.env)), expected)


def test_the_normaliser_goes_underneath_a_given_frame_stack(path):
    model = small_model(VecFrameStack(VecNormalize(raw_env()), 3)).learn(64)
    model.save(path)
    loaded = PPOVariant.load(path, VecFrameStack(raw_env(), 3))
    np.testing.assert_array_equal(
        episode_actions(loaded, frozen(loaded.env)), episode_actions(model, frozen(model.env))
    )


def test_reset_clears_the_frame_stack():
    agent = Agent.from_model(small_model(VecFrameStack(raw_env(), 3)))
    first, second = (agent.predict(RAW[0], deterministic=True)[0] for _ in range(2))
    agent.reset()
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(agent.predict(RAW[0], deterministic=True)[0], first)


class Squashed(VecNormalize):
    def _normalize_obs(self, obs, obs_rms):
        return np.tanh(obs / np.sqrt(obs_rms.var + self.epsilon))


class OwnStack(VecFrameStack):
    pass


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("Doubled", lambda env: Doubled(VecNormalize(env))),
        ("Doubled", lambda env: VecFrameStack(Doubled(VecNormalize(env)), 2)),
        ("Doubled", lambda env: Doubled(VecFrameStack(env, 2))),
        ("Squashed", Squashed),
        ("OwnStack", lambda env: OwnStack(env, 2)),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_unless_the_caller_leaves_it_out(name, wrap, path):
    model = small_model(wrap(raw_env())).learn(64)
    model.save(path)
    for make_agent in (lambda: load_agent(path), lambda: Agent.from_model(model)):
        with pytest.raises(ValueError, match=f"trained with {name}, .*leave_out_wrappers=True"):
            make_agent()
    with pytest.raises(ConfigError, match=f"{name}.*--leave-out-wrappers"):
        export(path)
    assert not path.with_suffix(".onnx").exists()
    assert export(path, leave_out_wrappers=True).left_out == [name]
    assert load_agent(path, leave_out_wrappers=True).predict(RAW)[0].shape == (6, 3)

    # With the env wrapped as in training, nothing has to be rebuilt.
    expected, env = episode_actions(model, frozen(model.env)), wrap(raw_env())
    wrapped = load_agent(path, leave_out_wrappers=True).on_wrapped_env(env)
    np.testing.assert_array_equal(episode_actions(wrapped, env), expected)


@pytest.mark.parametrize("wrap", [lambda env: Doubled(VecNormalize(env)), Squashed])
def test_load_does_not_put_a_plain_normaliser_in_the_place_of_others_code(wrap, path):
    model = small_model(wrap(raw_env())).learn(64)
    model.save(path)
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        PPOVariant.load(path, raw_env())
    np.testing.assert_array_equal(act(PPOVariant.load(path, wrap(raw_env()))), act(model))


def test_a_wrapper_inside_the_normaliser_is_part_of_the_env(path):
    model = small_model(VecNormalize(Doubled(raw_env()))).learn(64)
    model.save(path)
    expected = episode_actions(model, frozen(model.env))
    np.testing.assert_array_equal(episode_actions(load_agent(path), Doubled(raw_env())), expected)


class Shifted(VecEnvWrapper):
    def __init__(self, venv, shift):
        super().__init__(venv)
        self.shift = shift

    def reset(self):
        return self.venv.reset()

    def step_async(self, actions):
        self.venv.step_async(actions + self.shift)

    def step_wait(self):
        return self.venv.step_wait()


def test_a_stage_for_actions_is_saved_served_and_exported(path, monkeypatch):
    class Shift(Stage):
        kind, classes = "shift", (Shifted,)

        def __init__(self, wrapper, number):
            super().__init__(wrapper, number)
            self.shift = wrapper.shift

        @staticmethod
        def state_of(wrapper):
            return {"shift": wrapper.shift}

        def to_env(self, actions, xp):
            return actions + self.shift

    monkeypatch.setitem(STAGES, "shift", Shift)
    model = small_model(VecNormalize(Shifted(raw_env(), 5.0))).learn(64)
    model.save(path)
    exported = onnxruntime.InferenceSession(export(path).path).run(None, {"observation": RAW})[0]
    for actions in (load_agent(path).predict(RAW, deterministic=True)[0], exported):
        np.testing.assert_allclose(actions, act(model) + 5, atol=1e-5)


@pytest.fixture
def busy_threads():
    """A pool whose threads interrupt each other as often as Python allows."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(before)


@pytest.mark.parametrize("case", ["none", "two", "stack outside"])
def test_threads_that_share_a_new_agent_each_get_their_own_actions(case, engine, busy_threads):
    policy, observation, wrap = PIPELINES[case]
    model = small_model(wrap(raw_env(observation)), policy, engine=engine).learn(64)

    def play(agent, episode):
        agent.reset()
        return [agent.predict(row, deterministic=True)[0] for row in episode]

    episodes = np.random.default_rng(0).uniform(5, 50, (8, 60, 5))
    agents = [Agent.from_model(model), Agent.from_model(model)] * 4  # which share the policy
    actual = list(busy_threads.map(play, agents, episodes))
    np.testing.assert_array_equal(actual, [play(Agent.from_model(model), episode) for episode in episodes])


def test_an_episode_with_a_frame_stack_cannot_move_to_another_thread():
    agent = Agent.from_model(small_model(VecFrameStack(raw_env(), 3)))
    first = agent.predict(RAW[0], deterministic=True)[0]
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ValueError, match="this thread has not begun an episode"):
            pool.submit(agent.predict, RAW[1]).result()
        np.testing.assert_array_equal(pool.submit(agent.predict, RAW[0], None, True, True).result()[0], first)
    np.testing.assert_array_equal(copy.deepcopy(agent).predict(RAW[0], deterministic=True)[0], first)


def test_an_agent_scores_as_the_model_does(path):
    model = small_model(VecNormalize(make_vec_env("Pendulum-v1")), learning_rate=0.01).learn(256)
    model.save(path)
    with_statistics = VecNormalize(make_vec_env("Pendulum-v1", seed=1), training=False)
    with_statistics.obs_rms = model.env.obs_rms
    assert evaluate_policy(load_agent(path), make_vec_env("Pendulum-v1", seed=1), 2) == evaluate_policy(
        model, with_statistics, 2
    )


def test_an_agent_names_a_wrong_observation():
    agent = Agent.from_model(small_model(VecNormalize(raw_env())))
    with pytest.raises(ValueError, match=r"Unexpected observation shape \(4,\)"):
        agent.predict(np.zeros(4))
    with pytest.raises(ValueError, match=r"unpack env\.reset"):
        agent.predict((RAW[0], {}))
