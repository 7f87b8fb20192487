"""Reading RL Zoo's format, and refusing what cannot be used."""

from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import pytest
import torch as th
import yaml
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ppo_variants import ConfigError, load_config, load_suite, train
from sb3_ppo_variants.config.building import build_model
from sb3_ppo_variants.config.config_file import ConfigFile
from sb3_ppo_variants.config.environments import build_env
from sb3_ppo_variants.config.expressions import with_code_loaded
from sb3_ppo_variants.config.yaml_io import SHIPPED
from tests.helpers import logs_of, run_python, toy_config, zoo_configs


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="conf.yml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("name", ["ppo.yml", "ppo_lstm.yml"])
def test_every_zoo_entry_means_what_it_means_to_the_zoo(name, write):
    entries, file = yaml.safe_load((zoo_configs() / name).read_text()), ConfigFile(zoo_configs() / name)
    assert len(entries) > 30
    for entry, expected in entries.items():
        env_id = {"default": "FrozenLake-v1", "atari": "PongNoFrameskip-v4"}.get(entry, entry)
        config = file.resolve(env_id, {}, "")
        assert config.source.endswith(f"entry {entry!r}")
        for key, value in expected.items():
            if key in ("policy_kwargs", "normalize") and isinstance(value, str):
                assert with_code_loaded(config[key]) == eval(value, {"nn": th.nn})
            elif str(value).startswith("lin_"):
                assert float(config[key][4:]) == float(value[4:])
            else:
                assert config[key] == ([value] if key == "env_wrapper" and isinstance(value, str) else value)
        assert load_config(conf_file=write(config.to_yaml())) == config


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry", [name for name in yaml.safe_load((SHIPPED / "ppo.yml").read_text()) if name != "default"]
)
def test_every_shipped_entry_builds_and_acts(entry, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    config = load_config("ALE/Pong-v5" if entry == "atari" else entry)
    assert config.source.removesuffix(f", for {config['objective']}").endswith(f"entry {entry!r}")
    env = build_env(config, config["n_envs"], print)
    model = build_model(config, env)
    observations, *_ = env.step(model.predict(env.reset())[0])
    assert observations.shape == (config["n_envs"], *model.observation_space.shape)
    assert config["n_threads"] == 1 or config["policy"] == "CnnPolicy"


def test_wrap_order_and_arguments(write):
    file = write("""
Pendulum-v1:
  env_kwargs: {g: 5}
  monitor_kwargs: "dict(allow_early_resets=False)"
  env_wrapper:
    - gymnasium.wrappers.ClipReward:
        min_reward: -1
    - gymnasium.wrappers.TimeAwareObservation
  vec_env_wrapper: stable_baselines3.common.vec_env.VecCheckNan
  normalize: "{'clip_obs': 3, 'gamma': 0.5}"
  frame_stack: 2
  gamma: 0.9
""")
    env, chain = build_env(load_config(conf_file=file), 2, print), []
    assert (env.venv.gamma, env.venv.clip_obs, env.observation_space.shape) == (0.9, 3, (8,))
    while isinstance(env, VecEnvWrapper):
        chain.append(type(env).__name__)
        env = env.venv
    assert chain == ["VecFrameStack", "LeanVecNormalize", "EpisodeListener", "VecCheckNan"]
    outer = env.envs[0].env
    assert [type(outer), type(outer.env)] == [gym.wrappers.TimeAwareObservation, gym.wrappers.ClipReward]
    assert is_wrapped(outer.env.env, Monitor)
    assert (outer.unwrapped.g, outer.env.env.allow_early_resets) == (5, False)


def test_numbers_schedules_and_bare_words(write):
    file = write("""
Toy-v0:
  gym_packages: tests.toy_envs
  n_timesteps: 1.28e2
  n_steps: 64
  gamma: "9e-1"
  learning_rate: lin_3e-4
  ent_coef: lin_0.2
  vf_coef: 3e-4
  clip_range_vf: None
  normalize: yes
  env_kwargs: {fault: no}
  objective: fixed_kl
  objective_kwargs: {kl_coef: lin_4}
  policy_kwargs: {activation_fn: nn.ReLU}
""")
    config = load_config(conf_file=file)
    assert (config["n_timesteps"], config["vf_coef"], config["gamma"]) == (128, 0.0003, 0.9)
    assert (config["normalize"], config["env_kwargs"]["fault"], config.get("clip_range_vf")) == (True, False, None)
    model = build_model(config.with_settings(seed=0), build_env(config, 1, print)).learn(64, total_budget=128)
    assert [logs_of(model)[f"train/{key}"] for key in ("learning_rate", "ent_coef", "kl_coef")] == [1.5e-4, 0.1, 2]
    assert model.policy.activation_fn is th.nn.ReLU


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(write, encoding):
    text = '# café\nCartPole-v1:\n  n_steps: 32\n  policy_kwargs: "dict(\n    net_arch=[8],\n  )"\n'
    windows = write(text.replace("\n", "\r\n").encode(encoding), "windows.yml")
    assert load_config(conf_file=windows) == load_config(conf_file=write(text))


ADAPTIVE = """
CartPole-v1: {objective: adaptive_kl, objective_kwargs: {desired_kl: 0.03}, n_envs: 4, normalize: true, gamma: 0.9}
"""


def test_another_objective_drops_the_entrys_options(write, cli):
    status, out, err = cli("train", "--conf-file", write(ADAPTIVE), "--objective", "fixed_kl", "--dry-run")
    assert (status, err) == (0, "Dropped adaptive_kl's options (desired_kl): the objective is fixed_kl\n")
    assert yaml.safe_load(out)["CartPole-v1"]["objective_kwargs"] == {"kl_coef": 3}
    assert load_config(conf_file=write(ADAPTIVE), objective="adaptive_kl")["objective_kwargs"]["desired_kl"] == 0.03
    assert not Path("runs").exists()


def test_another_algo_keeps_what_applies(write):
    ppo, dqn = (load_config(conf_file=write(ADAPTIVE), algo=algo) for algo in ("ppo", "dqn"))
    assert (ppo["gamma"], ppo["n_envs"], ppo.get("objective")) == (0.9, 4, None)
    assert (dqn["gamma"], dqn["n_envs"], dqn["normalize"]) == (0.99, 1, True)
    assert "objective" in ppo.notes[0]
    assert "only the environment's keys" in dqn.notes[0]


SECTIONS = """
CartPole-v1:
  gamma: 0.9
  n_epochs: 3
  objective: fixed_kl
  objective_kwargs: {kl_coef: 7}
  by_objective:
    clip: {n_epochs: 4}
    fixed_kl: {gamma: 0.8}
    adaptive_kl:
      n_epochs: 5
      n_timesteps: 5e3
      objective_kwargs: {desired_kl: 3e-2}
    reverse_kl: {n_epochs: 6}
    spo:
"""


@pytest.mark.parametrize(
    ("overrides", "gamma", "n_epochs", "options"),
    [
        ({}, 0.8, 3, {"kl_coef": 7}),
        ({"objective": "clip"}, 0.9, 4, {}),
        ({"objective": "adaptive_kl"}, 0.9, 5, {"kl_coef": 1, "desired_kl": 0.03}),
        ({"objective": "adaptive_kl", "n_epochs": 9, "objective_kwargs": {}}, 0.9, 9, {"desired_kl": 0.01}),
        ({"objective": "reverse_kl"}, 0.9, 6, {"kl_coef": 3}),
        ({"objective": "spo"}, 0.9, 3, {"epsilon": 0.2}),
        ({"by_objective": None}, 0.9, 3, {"kl_coef": 7}),
        ({"algo": "ppo_variant_lstm"}, 0.8, 3, {"kl_coef": 7}),
        ({"algo": "ppo"}, 0.9, 4, {}),
        ({"algo": "a2c"}, 0.99, None, {}),
        ({"recipe": "soft_old_policy"}, 0.99, 10, {}),
    ],
)
def test_the_objective_chooses_its_own_values(overrides, gamma, n_epochs, options, write):
    config = load_config(conf_file=write(SECTIONS), **overrides)
    assert (config["gamma"], config.get("n_epochs")) == (gamma, n_epochs)
    assert options.items() <= config.get("objective_kwargs", {}).items()
    assert config["n_timesteps"] == (5000 if overrides.get("objective") == "adaptive_kl" else 100_000)
    assert load_config(conf_file=write(config.to_yaml())) == config
    assert "by_objective" not in config.to_yaml()


def test_a_run_says_that_it_took_its_objectives_values(write, cli):
    flags = ["--conf-file", write(SECTIONS), "--objective", "adaptive_kl", "-n", 64, "-params", "n_steps:64"]
    status, _, err = cli("train", *flags, "--run-dir", "run")
    assert (status, load_config(conf_file="run/config.yml")["n_epochs"]) == (0, 5)
    assert "entry 'CartPole-v1', for adaptive_kl" in err


def test_command_line_values(cli):
    pairs = ["learning_rate:lin_1e-3", "policy:'MlpPolicy'", "normalize:true", "policy_kwargs:dict(net_arch=[8, 8])"]
    flags = ["-n", "1e4", "--seed", "3", "--env-kwargs", "g:9.5", "size:(1,2)", "map:4x4", "--dry-run"]
    entry = yaml.safe_load(cli("train", "--env", "Pendulum-v1", "-params", *pairs, *flags)[1])["Pendulum-v1"]
    expected = {
        "learning_rate": "lin_0.001",
        "normalize": True,
        "policy_kwargs": {"net_arch": [8, 8]},
        "n_timesteps": 10000,
    }
    assert (expected | {"seed": 3, "env_kwargs": "dict(g=9.5, size=(1, 2, ), map='4x4')"}).items() <= entry.items()


def bomb():
    return "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))


def entry(*lines):
    return "CartPole-v1:\n" + "".join(f"  {line}\n" for line in lines)


BAD_FILES = [
    (entry("lerning_rate: 1"), ["entry 'CartPole-v1', key 'lerning_rate'", "Did you mean 'learning_rate'?"]),
    (entry("n_steps: many"), ["key 'n_steps'", "integer", "'many'"]),
    (entry("gamma: 0,99"), ["key 'gamma'", "'0,99'"]),
    (entry("gamma:"), ["key 'gamma'", "has no value"]),
    (entry("learning_rate: cos_3e-4"), ["key 'learning_rate'", "'cos_3e-4'"]),
    (entry("by_objectives: {clip: {}}"), ["key 'by_objectives'", "Did you mean 'by_objective'?"]),
    (entry("by_objective: [clip]"), ["key 'by_objective'", "each objective's name"]),
    (entry("by_objective: {adaptive: {}}"), ["key 'by_objective'", "Did you mean 'adaptive_kl'?"]),
    (entry("by_objective: {spo: 0.2}"), ["key 'by_objective.spo'", "must be a mapping"]),
    (entry("by_objective: {spo: {gama: 1}}"), ["key 'by_objective.spo.gama'", "Did you mean 'gamma'?"]),
    (entry("by_objective: {spo: {gamma: 2}}"), ["key 'by_objective.spo.gamma'", "got 2"]),
    (entry("by_objective: {spo: {objective: clip}}"), ["key 'by_objective.spo.objective'", "the entry itself"]),
    (entry("by_objective: {spo: {objective_kwargs: {kl_coef: 1}}}"), ["spo.objective_kwargs'", "belongs to"]),
    (entry("algo: a2c", "by_objective: {clip: {}}"), ["key 'by_objective'", "no choice of objectives"]),
    (entry("objective: adaptive"), ["key 'objective'", "Did you mean 'adaptive_kl'?"]),
    (entry("objective_kwargs: {kl_coef: 1}"), ["key 'objective_kwargs'", "belongs to"]),
    (entry("algo: sac"), ["key 'algo'", "'ppo_variant'"]),
    (entry("algo: a2c", "clip_range: 0.1"), ["key 'clip_range'"]),
    (entry("algo: dqn", "buffer_size: big"), ["key 'buffer_size'", "'big'"]),
    (entry("algo: ppo", "ent_coef: lin_0.1"), ["key 'ent_coef'", "not a schedule"]),
    (entry("normalize: {norm_ob: true}"), ["key 'normalize'", "Did you mean 'norm_obs'?"]),
    (entry("policy: MLPPolicy"), ["key 'policy'", "Did you mean 'MlpPolicy'?"]),
    (entry("policy_kwargs: {netarch: [8]}"), ["key 'policy_kwargs'", "Did you mean 'net_arch'?"]),
    (entry("policy_kwargs: dict(activation_fn=nn.Relu)"), ["key 'policy_kwargs'", "nn.Relu"]),
    (entry("policy_kwargs: \"dict(x=open('ran', 'w'))\""), ["key 'policy_kwargs'", "only literals"]),
    (entry("policy_kwargs: dict(x=().__class__)"), ["key 'policy_kwargs'", "only literals"]),
    (entry(f'policy_kwargs: "{"(" * 5000}"'), ["key 'policy_kwargs'"]),
    (entry("gamma: !!python/object/apply:builtins.open [ran, w]"), ["line 2"]),
    (entry("env_wrapper: no_such.Wrapper"), ["key 'env_wrapper'", "no_such"]),
    (entry("env_wrapper:", "  - gymnasium.wrappers.ClipReward:", "    min_reward: 1"), ["key 'env_wrapper'", "indent"]),
    (entry("env_kwargs: {gravty: 1}"), ["key 'env_kwargs'", "gravty"]),
    (entry("callback: builtins.dict"), ["key 'callback'", "BaseCallback"]),
    (entry("stop_reward: 1", "eval_freq: 0"), ["key 'stop_reward'"]),
    (entry("n_envs: 1e9"), ["key 'n_envs'", "65536"]),
    (entry("gamma: 0.9", "gamma: 0.8"), ["line 3", "duplicate key"]),
    ("CartPole-v1:\n\tgamma: 0.9", ["line 2"]),
    (entry("gamma:\xa00.9", "n_steps: 8"), ["non-breaking spaces"]),
    (entry("n_timesteps:"), ["has no value"]),
    ("gamma: 0.9", ["indented under an env id"]),
    ("Cartpole-v1: {}", ["no entry 'CartPole-v1'", "'Cartpole-v1'"]),
    ("", ["found nothing"]),
    ("# café\ndefault: {}".encode("cp1252"), ["save it as UTF-8"]),
    ("#" * 300_000, ["limit of 256 KB"]),
    ("a: " + "[" * 100_000, ["limit of 32 levels"]),
    ("a: &a [*a]", ["limit of 32 levels"]),
    (bomb(), ["limit of 100,000 values"]),
]


@pytest.mark.parametrize(("content", "words"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_gets_one_message_and_no_folder(content, words, write, cli, tmp_path):
    status, out, err = cli("train", "--env", "CartPole-v1", "--conf-file", write(content).name)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert [word for word in ["conf.yml", *words] if word not in err] == []
    assert [file.name for file in tmp_path.iterdir()] == ["conf.yml"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--env", "cartpole-v1"], "Did you mean 'CartPole-v1'?"),
        (
            ["--env", "CartPole-v1", "--conf-file", "cnf.yml"],
            "cnf.yml: No such file or directory. Did you mean 'conf.yml'?",
        ),
        (["--env", "CartPole-v1", "-params", "gamma=0.9"], "expected key:value"),
        (["--env", "CartPole-v1", "-params", "gamma:float(1)"], "key 'gamma': only literals"),
        (["--env", "Pendulum-v0"], "Did you mean 'Pendulum-v1'?"),
        (["--env", "Hopper-v3"], "Did you mean 'Hopper-v5'?"),
        (["--env", "CartPole-v1", "-n", "0"], "the command line, key 'n_timesteps'"),
        (["--env", "Pendulum-v1", "--stop-reward"], "no reward threshold of its own"),
        (["--env", "Pendulum-v1", "--algo", "dqn"], "only supports"),
        (["--env", "Mine-v0", "--gym-packages", "no_such"], "Cannot import 'no_such'"),
        ([], "say which with --env"),
    ],
)
def test_bad_flags(args, message, cli, write):
    write("default: {}")
    status, _, err = cli("train", *args)
    assert status == 2
    assert message in err
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_missing_extra_gives_the_install_command(tmp_path):
    code = """
import sys
from sb3_ppo_variants.cli.main import main
sys.modules.update(Box2D=None, mujoco=None, ale_py=None, sb3_contrib=None)
for args in (["LunarLander-v3"], ["Hopper-v5"], ["ALE/Pong-v5"], ["CartPole-v1", "--algo", "trpo"]):
    assert main(["train", "--env", *args]) == 2
"""
    messages = run_python(code, cwd=tmp_path).stderr
    assert [
        extra for extra in ("box2d", "mujoco", "atari", "contrib") if f'pip install ".[{extra}]"' not in messages
    ] == []


def test_python_callers_get_the_same_errors():
    with pytest.raises(ConfigError, match="Did you mean 'n_steps'"):
        load_config("CartPole-v1", nsteps=3)
    config = toy_config(policy_kwargs={"activation_fn": th.nn.ELU}, n_timesteps=64)
    assert train(config).model.policy.activation_fn is th.nn.ELU


def test_help_imports_nothing_heavy():
    code = "import sys; import sb3_ppo_variants.cli.main; print({'numpy', 'torch', 'ruamel'} & set(sys.modules))"
    assert run_python(code).stdout.strip() == "set()"


def test_reading_a_config_runs_no_code(write, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write("open('ran', 'w')", "loud.py")
    file = write(
        "default: {recipe: monte_carlo, gym_packages: loud, env_wrapper: loud.Wrapper, callback: loud.Callback,\n"
        "  extensions: loud.Loss, policy_kwargs: {activation_fn: loud.Act}}"
    )
    suite = write("envs: loud:Mine-v0\nconf_file: conf.yml\nbaselines: loud:rule\nsettings: {a: {}}", "suite.yml")
    assert [load_config("loud:Mine-v0", file)["policy"], len(load_suite(suite))] == ["auto", 10]
    assert not Path("ran").exists()


def test_the_zoos_other_config_files(write):
    entry = {"gamma": 0.9, "n_timesteps": 1e3, "policy": "MlpPolicy", "policy_kwargs": {"activation_fn": th.nn.ELU}}
    saved = write(yaml.dump(OrderedDict(entry)), "config.yml")  # as the Zoo saves it with a run
    assert load_config("FrozenLake-v1", saved) == load_config("FrozenLake-v1", **entry)
    with pytest.raises(ConfigError, match="read as YAML and never run"):
        load_config("CartPole-v1", write("import torch\nhyperparams = {}", "mine.py"))
