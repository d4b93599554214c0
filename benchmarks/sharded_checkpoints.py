"""Checkpoints of an FSDP model with AdamW, beside torch.distributed.checkpoint (DCP).

    xbackend run -n 2 benchmarks/sharded_checkpoints.py [large] [small]

Both sides sync to the disk, and only ours has checksums. Each time is from a barrier to a barrier,
and includes getting the state out of the objects, or into them. A stall is how long a background
save takes to return. The rivals take turns, and the files are in the page cache for a restore.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import xbackend

CASES = {"large": (16, 2048, 5), "small": (500, 64, 3)}  # layers, width, rounds


def rivals(xb, job, folder):
    """Return, for each task, our call and DCP's. A call may return what to wait for."""
    checkpoints, theirs = xbackend.Checkpoints(xb, f"{folder}/ours"), f"{folder}/dcp"

    def state():
        return dict(zip(job, get_state_dict(*job.values()), strict=True))

    def dcp_restore():
        dcp.load(loaded := state(), checkpoint_id=theirs)
        set_state_dict(
            *job.values(), model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    def background():
        checkpoints.save(2, job, wait=False)
        return checkpoints.wait

    def dcp_background():
        return dcp.async_save(state(), checkpoint_id=f"{theirs}-2", process_group=BESIDE).result

    return {
        "save": (lambda: checkpoints.save(1, job), lambda: dcp.save(state(), checkpoint_id=theirs)),
        "restore": (lambda: checkpoints.restore(job), dcp_restore),
        "stall": (background, dcp_background),
    }


def timed(call):
    os.sync()
    torch.distributed.barrier()
    start = time.perf_counter()
    finish = call()
    torch.distributed.barrier()
    seconds = time.perf_counter() - start
    if callable(finish):
        finish()
    return seconds


def measure(xb, layers, width, rounds):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    model = xb.train.wrap(model, "fsdp")
    job = {"model": model, "optimizer": xb.train.optimizer(model, "adamw", lr=1e-3)}
    model(torch.ones(1, width)).sum().backward()
    xb.train.step(job["optimizer"])
    samples = {}
    for turn in range(rounds):
        folder = xb.dist.broadcast(tempfile.mkdtemp() if xb.is_main else None)
        for task, calls in rivals(xb, job, folder).items():
            for side in (turn % 2, 1 - turn % 2):
                samples.setdefault(task, ([], []))[side].append(timed(calls[side]))
        xb.dist.barrier()
        if xb.is_main:
            shutil.rmtree(folder)
    if xb.is_main:
        print(f"{2 * layers} tensors, {12 * layers * width * (width + 1) / 1e6:.0f} MB of state")
        for task, sides in samples.items():
            ours, theirs = map(statistics.median, sides)
            spreads = [f"({min(side):.2f} to {max(side):.2f})" for side in sides]
            print(
                f"  {task:8} ours {ours:5.2f} s {spreads[0]}, DCP {theirs:5.2f} s {spreads[1]}: "
                f"{ours / theirs:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    xb = xbackend.get("torch")
    xb.setup("cpu", seed=0)
    BESIDE = torch.distributed.new_group()  # async_save's thread uses collectives
    for case in sys.argv[1:] or CASES:
        measure(xb, *CASES[case])
