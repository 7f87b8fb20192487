"""Real ranks on loopback."""

import csv
import json
import signal
import sys

import numpy as np
import psutil
import pytest
from torch import distributed as dist

from sb3_ppo_variants import ConfigError, bench, load_config, train
from sb3_ppo_variants.training.ranks import Ranks
from tests.helpers import torchrun, toy_config, wait_for
from tests.rank_script import check_averaged_gradient, check_whole_run, what_ranks_saw


@pytest.mark.slow
def test_a_users_script_under_torchrun(tmp_path):
    """One test, since starting ranks takes longer than all that they do."""
    seen = what_ranks_saw(tmp_path, "cpu")
    for engine in ("torch", "fused"):
        check_averaged_gradient(*seen["one_step", engine])
        check_whole_run(*seen["whole_run", engine])

    alone, halfway, joined = (np.array([rank["weights"] for rank in seen["local", tau]]) for tau in (1e-9, 0.5, 1))
    assert np.abs(alone[0] - alone[1]).max() > 0.01
    np.testing.assert_allclose(halfway, (alone + alone.mean(0)) / 2, atol=1e-6)
    np.testing.assert_array_equal(joined[0], joined[1])
    assert seen["local stop"][0]["n_updates"] == seen["local stop"][1]["n_updates"] < 20
    np.testing.assert_equal(*seen["two threads"])
    assert seen["two threads"][0][1] == 1

    # Rank 1 stops 8 steps into its second rollout, and rank 0 at the end of its own.
    assert seen["stopped"][0][0] == 2 * (64 + 40)
    np.testing.assert_equal(*seen["stopped"])

    for fault, expected in [
        ("reward", "NonFiniteError('reward'"),
        ("returns", "NonFiniteError('loss'"),
        ("alone", "NonFiniteError('loss'"),
        ("exception", "the simulator broke"),
        ("unlike", "must agree on n_steps"),
    ]:
        assert [(expected in error, finite) for error, finite in seen["failing", fault]] == [(True, True)] * 2, fault
    assert seen["writes"] == (([".npz", ".zip"], 1), ([], 0))


@pytest.mark.slow
def test_a_silent_rank_ends_the_job_and_the_same_command_resumes_it(tmp_path):
    run = tmp_path / "run"
    command = ["sb3_ppo_variants", "train", "--env", "Toy-v0", "--gym-packages", "tests.toy_envs", "--run-dir", run]
    command += [
        "--recipe",
        "spinning_up",
        "-n",
        40_000,
        "--env-kwargs",
        "delay:0.00001",
        "--hyperparams",
        "n_epochs:5",
        "critic_epochs:5",
    ]
    job = torchrun("-m", *command, PPO_VARIANTS_RANK_TIMEOUT="8")
    try:
        wait_for((run / "model.zip").exists, job)
        (second,) = (child for child in psutil.Process(job.pid).children() if child.environ().get("RANK") == "1")
        (first,) = set(psutil.Process(job.pid).children()) - {second}
        second.send_signal(signal.SIGSTOP)
        wait_for(lambda: not first.is_running() or first.status() == psutil.STATUS_ZOMBIE)
        second.kill()
        _, errors = job.communicate(timeout=60)
    finally:
        job.terminate()
    assert job.returncode != 0
    assert "Another rank has died, or has not answered for 8 seconds" in errors
    assert not (run / "summary.json").exists()

    job = torchrun("-m", *command)
    output, errors = job.communicate(timeout=120)
    assert job.returncode == 0, errors
    assert errors.count("resuming from step") == output.count("Finished after 40,000 steps") == 1
    assert json.loads((run / "summary.json").read_text())["ranks"] == 2
    assert load_config(conf_file=run / "config.yml")["n_steps"] == 2000
    with (run / "progress.csv").open() as file:
        steps = [int(row["time/total_timesteps"]) for row in csv.DictReader(file) if row["time/iterations"]]
    assert steps == list(range(4000, 40_001, 4000))


def test_what_has_no_ranks_is_refused_under_torchrun(monkeypatch, tmp_path):
    for name, value in {"TORCHELASTIC_RUN_ID": "1", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="dqn cannot combine with several ranks"):
        train(toy_config(algo="dqn"))
    with pytest.raises(ConfigError, match=r"bench.*torchrun"):
        bench([toy_config()], tmp_path)


def test_a_torch_build_without_nccl_sends_gpu_tensors_through_gloo(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert dist.get_backend(Ranks()._on_gpus) == "gloo"
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_no_thread_of_gloo_outlives_python(tmp_path):
    (tmp_path / "script.py").write_text(
        "import atexit, pathlib\n"
        "names = lambda: [file.read_text() for file in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "say = lambda when: print(f'{when}={any(name.startswith(\"pt_gloo\") for name in names())}', flush=True)\n"
        "atexit.register(say, 'last')\n"
        "from sb3_ppo_variants.training.ranks import join_ranks\n"
        "ranks = join_ranks()\n"
        "ranks.gather(1)\n"
        "say('working')\n"
    )
    job = torchrun(tmp_path / "script.py")
    output, errors = job.communicate(timeout=120)
    assert (job.returncode, output.count("working=True"), output.count("last=False")) == (0, 2, 2), errors
