"""The real RL Zoo's own scripts, with our algorithm registered. Each runs in a process of its own."""

import json
import zipfile

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.slow

SCRIPT = """
import shlex, sys
from sb3_ppo_variants import register_with_rl_zoo
register_with_rl_zoo()
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train
for line in sys.argv[1:]:
    script, *arguments = shlex.split(line)
    sys.argv = [script, "--algo", "ppo_variant", "--env", "CartPole-v1", "-f", "logs", *arguments]
    {"train": train, "enjoy": enjoy}[script]()
"""
CONFIG = """
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 256
  n_steps: 64
  normalize: true
  ent_coef: lin_0.01
  objective: adaptive_kl
  objective_kwargs: {desired_kl: 2e-2}
  by_objective:
    adaptive_kl: {critic_epochs: 3}
"""


def test_train_enjoy_continue_and_tune(tmp_path):
    (tmp_path / "conf.yml").write_text(CONFIG)
    commands = [
        "train -n 512",
        "train --conf-file conf.yml",
        "enjoy --no-render -n 300",
        "train --conf-file conf.yml -i logs/ppo_variant/CartPole-v1_2/CartPole-v1.zip",
        "train --conf-file conf.yml -optimize --n-trials 2 --n-evaluations 1 --no-optim-plots --seed 0",
        "train --algo ppo_variant_lstm --env Acrobot-v1 -n 64 --hyperparams n_envs:1 n_steps:64",
    ]
    out = run_python(SCRIPT, *commands, cwd=tmp_path).stdout
    assert [
        words
        for words in ("Using the fused engine", "Episode Reward", "Number of finished trials:  2")
        if words not in out
    ] == []

    def saved(run):
        with zipfile.ZipFile(tmp_path / f"logs/ppo_variant/CartPole-v1_{run}/CartPole-v1.zip") as members:
            return json.loads(members.read("ppo_variant.json"))

    def objective(run):
        return saved(run)["objective"]

    assert saved(2)["critic_epochs"] == 3
    assert (tmp_path / "logs/ppo_variant_lstm/Acrobot-v1_1/Acrobot-v1.zip").exists()
    assert objective(1)["name"] == "clip"
    assert objective(2)["options"]["desired_kl"] == 0.02
    assert objective(3)["options"]["kl_coef"] < objective(2)["options"]["kl_coef"] < 1
