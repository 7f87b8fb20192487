"""What a new process pays: imports, and the kernels' cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sb3_ppo_variants
from tests.helpers import run_python

pytestmark = pytest.mark.slow

TRAIN = """
from numba.core import event
from sb3_ppo_variants import PPOVariant
with event.install_recorder("numba:compile") as compilations:
    for env, objective in [("CartPole-v1", "clip"), ("Pendulum-v1", "adaptive_kl")]:
        PPOVariant("MlpPolicy", env, n_steps=64, objective=objective, engine="fused").learn(64)
print(len(compilations.buffer))
"""
NOTICE = "Compiling kernels"


def test_importing_is_lazy_and_changes_no_global_setting():
    code = """
import os, sys
import sb3_ppo_variants
assert "torch" not in sys.modules
import stable_baselines3, threadpoolctl, torch

def settings():
    threads = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return threads, (torch.get_num_threads(), torch.distributions.Distribution._validate_args, dict(os.environ))

threads, before = settings()
for name in sb3_ppo_variants.__all__:
    getattr(sb3_ppo_variants, name)
assert settings()[1] == before
for engine in ("fused", "torch"):
    sb3_ppo_variants.PPOVariant("MlpPolicy", "CartPole-v1", n_steps=64, engine=engine).learn(64)
assert settings()[1][:2] == before[:2]
assert threads.items() <= settings()[0].items() and len(set(settings()[0].values())) <= len(set(threads.values()))
"""
    run_python(code)


def test_kernels_compile_once_even_for_a_read_only_install_and_racing_workers(tmp_path):
    package = tmp_path / "site" / "sb3_ppo_variants"
    shutil.copytree(Path(sb3_ppo_variants.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not bind root, but a file in the cache folder's place binds everyone.
    (package / "engines" / "fused" / "kernels" / "__pycache__").touch()
    env = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    place = {"cwd": package.parent, "env": env | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}}

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", TRAIN], **place, **pipes) for _ in range(2)]
    notices = [worker.communicate()[1].count(NOTICE) for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    assert max(notices) == 1

    later = run_python(TRAIN, **place)
    assert (later.stdout.strip(), later.stderr) == ("0", "")

    # The formulas are callees in another file, whose change Numba alone would miss.
    with (package / "objectives" / "formulas.py").open("a") as file:
        file.write("# changed\n")
    with subprocess.Popen([sys.executable, "-c", TRAIN], **place, **pipes) as changed:
        noticed = any(NOTICE in line for line in changed.stderr)
        changed.kill()  # the rest of the compilation would show nothing more
    assert noticed


TWICE = """
import sys
from pathlib import Path
from numba import int64
from sb3_ppo_variants.compiling import Kernels

kernels = Kernels([Path(__file__)])

@kernels.declare(int64)
def twice(x):
    return 2 * x

if sys.argv[1:] == ["full"]:
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
kernels.load()
assert twice(21) == 42
"""


def test_a_full_disk_or_a_damaged_cache_costs_only_a_compilation(tmp_path):
    (script := tmp_path / "twice.py").write_text(TWICE)
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}

    def compiles(*args):
        result = subprocess.run([sys.executable, script, *args], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return NOTICE in result.stderr

    assert compiles("full")
    assert compiles()
    for pattern, content in [("*.nbc", b""), ("*.nbi", b"\0" * 99)]:
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(content)
        assert compiles()
    assert not compiles()


def test_the_normaliser_works_with_numbas_compiler_switched_off():
    code = """
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from sb3_ppo_variants import LeanVecNormalize

steps = []
for cls in (LeanVecNormalize, VecNormalize):
    env = cls(make_vec_env("CartPole-v1", 2, seed=0))
    env.reset()
    steps.append([env.step([0, 1])[:2] for _ in range(20)])
np.testing.assert_equal(*steps)
"""
    run_python(code, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
