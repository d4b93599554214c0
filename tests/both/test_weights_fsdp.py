"""Both generations of torch's FSDP save, load and trace their full state, on two real ranks."""

import os
import subprocess
import sys
from pathlib import Path

JOB = Path(__file__).parents[1] / "support" / "weights_fsdp_job.py"


def test_sharded_models_save_and_load_their_full_state(tmp_path):
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as stream:
                command = [sys.executable, JOB, str(rank), tmp_path]
                ranks.append(subprocess.Popen(command, env=environ, stdout=stream, stderr=stream))
        codes = [process.wait(120) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
