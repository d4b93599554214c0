"""Both generations of torch's FSDP save, load and trace their full state, on two real ranks."""

import sys
from pathlib import Path

from xbackend.testing._local_jobs import rank_environments, run_together

JOB = Path(__file__).parents[1] / "support" / "weights_fsdp_job.py"


def test_sharded_models_save_and_load_their_full_state(tmp_path):
    ranks = run_together([sys.executable, str(JOB), str(tmp_path)], rank_environments(2), 120)
    assert [rank.code for rank in ranks] == [0, 0], "\n".join(rank.output for rank in ranks)
