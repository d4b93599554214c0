"""Backends that are broken on purpose, one core hook each, must fail the contract suite."""

import json

import pytest

from programs import run, write
from xbackend.hookspecs.core import CoreHooks

# Each replaces one hook of the torch backend; `real` is the hook that it replaces.
FAULTS = {
    "xb_process_group": "lambda: (0, 1)",
    "xb_worker": "lambda: real() and (*real()[:2], 0)",
    "xb_devices": "lambda: [*real(), Device('cuda:99')]",
    "xb_set_device": "lambda device: torch.set_default_device('meta')",
    "xb_current_device": "lambda: Device('cuda:1')",
    "xb_virtual_devices": "lambda: [Device('abacus')]",
    "xb_device_name": "lambda device: None",
    "xb_native_device": "lambda device: torch.device('meta')",
    "xb_configure": "lambda deterministic, tf32: real(bool(deterministic), tf32)",
    "xb_seed": "lambda seed: seed and real(seed)",
    "xb_rng_state": "lambda device: (real(device), torch.rand(1))[0]",
    "xb_set_rng_state": "lambda state, device: None",
    "xb_unwrap": "lambda model: getattr(model, 'module', real(model))",
    "xb_tensor_types": "lambda: (torch.nn.Parameter,)",
    "xb_tensor_info": "lambda tensors: [i._replace(dtype='float32') for i in real(tensors)]",
    "xb_move": "lambda tensors, device, dtype, non_blocking: "
    "real([t.detach() for t in tensors], device, dtype, non_blocking)",
    "xb_model_types": "lambda: ()",
    "xb_move_model": "lambda model, device, dtype: real(model, device, None)",
    "xb_from_numpy": "lambda arrays: "
    "[t.float() if t.is_floating_point() else t for t in real(arrays)]",
    "xb_to_numpy": "lambda tensors: "
    "[a.view('u2') if a.dtype.name == 'bfloat16' else a for a in real(tensors)]",
    "xb_export_dlpack": "lambda tensors: [t.flip(0) for t in tensors]",
    "xb_import_dlpack": "lambda tensors: [t.clone() for t in real(tensors)]",
}

# torch is imported once; each fault then gets a forked process in which no backend is loaded yet.
DRIVER = """
    import json, os, sys
    import pytest, torch, torch._dynamo, torch._inductor.config
    from xbackend import Device, hookimpl
    from xbackend_torch import core

    codes = {}
    for hook, source in json.loads(sys.argv[1]).items():
        if not (pid := os.fork()):
            real = getattr(core, hook, None)
            if real:
                setattr(core, hook, hookimpl(eval(source)))
            options = ["-x", "-q", "-p", "no:cacheprovider", "-k", "not live_group and not spawned"]
            os._exit(pytest.main(["test_it.py::TestCore", *options]))
        codes[hook] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    json.dump(codes, open("codes.json", "w"))
"""
SUITE = """
    from xbackend.testing import contract_suite
    from xbackend_torch.harness import TorchHarness

    globals().update(contract_suite(TorchHarness()))
"""


def test_every_core_hook_has_a_fault():
    assert FAULTS.keys() == {name for name in vars(CoreHooks) if name.startswith("xb_")}


def test_each_fault_fails_the_suite_and_no_fault_passes(tmp_path):
    write(tmp_path / "test_it.py", SUITE)
    faults = json.dumps({"sound": "", **FAULTS})
    done = run(
        write(tmp_path / "driver.py", DRIVER),
        faults,
        cwd=tmp_path,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
    )
    assert done.code == 0, done.output
    codes = json.loads((tmp_path / "codes.json").read_text())
    assert codes == {
        "sound": pytest.ExitCode.OK,
        **dict.fromkeys(FAULTS, pytest.ExitCode.TESTS_FAILED),
    }
