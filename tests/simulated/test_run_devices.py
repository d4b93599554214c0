"""`xbackend run` with more ranks than Paddle has simulated devices."""

import pytest

from programs import run, selected_backend, write

JOB = """
    import os, xbackend
    xb = xbackend.get()
    try:
        xb.setup(timeout=120)
    except ValueError as error:
        refusal = error
    xb.setup("cpu", timeout=120)
    os.write(1, f"<{xb.dist.all_reduce(1)} on {xb.device}> {refusal}\\n".encode())
"""


@pytest.mark.skipif(selected_backend() != "paddle", reason="torch's device serves one process")
def test_too_many_ranks_get_one_clear_error_and_can_use_the_cpu(tmp_path):
    done = run("-m", "xbackend", "run", "-n", 4, write(tmp_path / "job.py", JOB))
    assert done.code == 0, done.output
    lines = [line for line in done.output.splitlines() if line.startswith("<4 on cpu>")]
    assert len(lines) == 4, done.output
    assert all("4 ranks" in line and "3 " in line for line in lines), lines
