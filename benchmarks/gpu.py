"""The check for a machine with a GPU: the contract suite, then timings, on each framework.

    python benchmarks/gpu.py

With two GPUs the suite's jobs of two ranks use them, and with three its jobs of three do too.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile

import numpy as np
from timers import medians, show

import xbackend

NO_ACCELERATOR = 3


def measure(width, rounds):
    xb = xbackend.get()
    if xb.setup(seed=0) == "cpu":
        sys.exit(NO_ACCELERATOR)
    framework = importlib.import_module(xb.name)
    nn, on_torch = framework.nn, xb.name == "torch"
    native_device = str(xb.device) if on_torch else xb.device.replace("cuda", "gpu")
    samples = np.random.randn(1024, width).astype("float32")

    def finished(tensor):
        """Reading a value waits for all the work that the device was given before."""
        return float(tensor.detach().sum())

    def report(title, rivals):
        show(f"{xb.name} on {xb.device}: {title}", medians(rivals, rounds), 1e-3, "ms")

    host = {str(key): xb.to_tensor(samples[:64], "cpu") for key in range(8)}
    rivals = {
        "by hand": lambda: finished([each.to(native_device) for each in host.values()][-1]),
        "xb.move": lambda: finished(xb.move(host)["7"]),
    }
    report("moving 8 tensors", rivals)

    layers = [nn.Linear(width, width) if index % 2 == 0 else nn.ReLU() for index in range(7)]
    model = xb.train.wrap(nn.Sequential(*layers))
    optimizer = xb.train.optimizer(model, "adamw", lr=1e-4)
    clear = optimizer.zero_grad if on_torch else lambda: optimizer.clear_grad(False)
    data = framework.utils.data if on_torch else framework.io
    pinned = {"pin_memory": xb.device.type == "cuda"} if on_torch else {}
    native_loader = data.DataLoader(xbackend.as_dataset(xb, samples), batch_size=64, **pinned)
    loader = xbackend.Loader(xb, samples, batch_size=64, device=xb.device)

    def by_hand():
        total = 0
        for batch in native_loader:
            loss = model(batch.to(native_device)).square().mean()
            loss.backward()
            optimizer.step()
            clear()
            total = total + loss.detach()
        return finished(total)

    def with_xbackend():
        metrics = xbackend.Metrics(xb)
        for batch in loader:
            loss = model(batch).square().mean()
            loss.backward()
            xb.train.step(optimizer)
            metrics.update({"loss": loss})
        return metrics.compute()

    report("an epoch of 16 steps", {"by hand": by_hand, "xbackend": with_xbackend})

    with tempfile.TemporaryDirectory() as folder:
        checkpoints = xbackend.Checkpoints(xb, folder, keep=1)
        objects = {"model": model, "optimizer": optimizer}

        def native_save():
            with open(os.path.join(folder, "native"), "wb") as file:
                state = {name: thing.state_dict() for name, thing in objects.items()}
                framework.save(state, file if on_torch else file.name)
                os.fsync(file.fileno())

        rivals = {"its own save": native_save, "xbackend": lambda: checkpoints.save(1, objects)}
        report("a checkpoint", rivals)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=4096, help="of the model's layers")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only-timings", action="store_true", help="of the selected backend")
    args = parser.parse_args()
    if args.only_timings:
        return measure(args.width, args.rounds)
    codes = {}
    for name in xbackend.available():  # each framework gets the GPU to itself
        variables = {**os.environ, "XBACKEND": name}
        timings = [sys.executable, __file__, *sys.argv[1:], "--only-timings"]
        code = subprocess.run(timings, env=variables).returncode
        if code == NO_ACCELERATOR:
            print(f"{name} sees no accelerator, and was left out.")
            continue
        check = subprocess.run([sys.executable, "-m", "xbackend", "check"], env=variables)
        codes[name] = code or check.returncode
    if not codes:
        sys.exit("No framework sees an accelerator. Install one that was built for your GPU.")
    print(*(f"{name}: {'failed' if code else 'passed'}" for name, code in codes.items()), sep="\n")
    sys.exit(any(codes.values()))


if __name__ == "__main__":
    main()
