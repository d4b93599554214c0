"""Translate one small model of each family, and count what came of it.

    python tests/support/sweep.py RESULTS [PATTERN ...]

Each family's result is a file in the folder RESULTS, and a family that has one is not run again.
The order is shuffled, so that a sweep that is cut short is a fair sample. A pattern such as
"timm/*" picks families.
"""

import collections
import fnmatch
import gc
import json
import multiprocessing
import pickle
import random
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import sweep_timm
import sweep_transformers
import xbackend
from op_worker import Worker

LIBRARIES = {"timm": sweep_timm, "transformers": sweep_transformers}
CPU_SECONDS = 300
EXAMPLE, UNSEEN = (2, 12), (5, 19)


def free_axes(example, length):
    if not length:
        return None
    return {name: {0: "batch", 1: "length"} for name in example}


def exports(model, example):
    """Whether torch.export by itself accepts the model, in both modes."""
    shapes = {name: {0: torch.export.Dim.AUTO} for name in example}
    try:
        for training in (False, True):
            torch.export.export(
                model.train(training), (), example, dynamic_shapes=shapes, strict=False
            )
    except Exception:
        return False
    return True


def translated(library, family, folder):
    """The result so far. For a translation, also a call that its check has not seen."""
    torch.manual_seed(0)
    try:
        name, model, call = LIBRARIES[library].build(family)
    except Exception as error:
        return {"outcome": "not built", "reason": f"{type(error).__name__}: {error}"}, None
    example, result = call(*EXAMPLE), {"model": name}
    for length in (True, False) if library == "transformers" else (False,):
        try:
            xbackend.translate(model, folder, kwargs=example, dynamic=free_axes(example, length))
            break
        except xbackend.XBackendError as error:
            result["reason"] = str(error)
    else:
        return {**result, "outcome": "refused" if exports(model, example) else "not exported"}, None
    unseen = call(UNSEEN[0], UNSEEN[1] if length else EXAMPLE[1])
    outputs = [x for x in tree_leaves(model.eval()(**unseen)) if isinstance(x, torch.Tensor)]
    arrays = {key: value.numpy() for key, value in unseen.items()}
    return {**result, "outcome": "translated", "free_length": length}, (
        arrays,
        [x.detach().numpy() for x in outputs],
    )


def in_child(library, family, scratch):
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    warnings.simplefilter("ignore")
    (scratch / "result").write_bytes(pickle.dumps(translated(library, family, scratch / "twin")))


def verdict(found, expected):
    """What a second look at a translation, apart from its own check, adds to the result."""
    if isinstance(found, str):
        guarded = "translate" in found.splitlines()[-1].lower()  # it says how to translate again
        return {"unseen": found[-600:]} if guarded else {"outcome": "wrong", "reason": found[-600:]}
    if [x.shape for x in found] != [x.shape for x in expected]:
        return {"outcome": "wrong", "reason": "the outputs have other shapes"}
    pairs = zip(found, expected, strict=True)
    errors = [np.abs(x * 1.0 - y).max() / (np.abs(y).max() + 1e-30) for x, y in pairs if y.size]
    error = float(np.max(errors))
    return {"error": error} if error < 1e-3 else {"outcome": "wrong", "reason": f"off by {error}"}


def attempt(name, worker):
    """A fork is cheap, and keeps one family's memory, state and crashes from the next."""
    with tempfile.TemporaryDirectory() as folder:
        scratch, start = Path(folder), time.monotonic()
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=in_child, args=(*name.split("/"), scratch))
        child.start()
        child.join()
        if child.exitcode:
            return {"outcome": "crashed", "reason": f"exit code {child.exitcode}"}
        result, unseen = pickle.loads((scratch / "result").read_bytes())
        if unseen:
            found = worker.ask("run_translation", (scratch / "twin", unseen[0]))
            result.update(verdict(found, unseen[1]))
        return {**result, "seconds": round(time.monotonic() - start)}


def sweep(results, patterns=("*",)):
    """Each picked family's result, by its name."""
    names = [
        f"{key}/{family}" for key, library in LIBRARIES.items() for family in library.families()
    ]
    random.Random(0).shuffle(names)
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        # The first translation imports much and fills caches, which every fork then inherits.
        torch.set_num_threads(1)
        translated("transformers", "mixtral", Path(folder, "first"))
        gc.freeze()
        worker = Worker(Path(folder), "import paddle")
        try:
            for name in names:
                if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                    file = results / f"{name}.json"
                    if not file.exists():
                        file.parent.mkdir(parents=True, exist_ok=True)
                        file.write_text(json.dumps(attempt(name, worker)))
                    found[name] = json.loads(file.read_text())
        finally:
            worker.close()
    return found


if __name__ == "__main__":
    every = sweep(Path(sys.argv[1]), sys.argv[2:] or ["*"])
    for name, result in sorted(every.items()):
        if result["outcome"] != "translated":
            print(f"{name}: {result['outcome']}: {result['reason'][:300]}")
    print(
        collections.Counter((name.split("/")[0], each["outcome"]) for name, each in every.items())
    )
