import os
import signal

import pytest
import torch as th

from sb3_ppo_variants.cli.main import main
from tests.helpers import ROOT

th.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start: beside other workers, threads only wait
# A shell's background job ignores Ctrl-C, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["fused", "torch"])
def engine(request):
    return request.param


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. Returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # for workers

    def run(*args):
        capsys.readouterr()
        return main(list(map(str, args))), *capsys.readouterr()

    return run
