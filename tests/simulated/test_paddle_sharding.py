"""Paddle's own ways of training under `wrap`, `fsdp` included, on two simulated devices."""

import sys

from programs import ROOT
from xbackend.testing._local_jobs import rank_environments, run_together


def test_two_ranks(tmp_path):
    command = [sys.executable, str(ROOT / "tests/support/train_paddle_job.py"), str(tmp_path)]
    for done in run_together(command, rank_environments(2), 600):
        assert done.code == 0, done.output
        assert "passed check_sharded_by_the_user" in done.output
