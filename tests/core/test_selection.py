"""Selection and plugin loading, with made-up frameworks in new interpreters."""

import json

import pytest

from programs import ROOT, install, python, run, write

CORE = (ROOT / "examples/xbackend-numpy/xbackend_numpy/core.py").read_text()
CORE = CORE.replace("import ml_dtypes\n", "")  # it is slow, and nothing here casts
NO_REAL_FRAMEWORK = "import sys; sys.modules.update(torch=None, paddle=None)\n"


@pytest.fixture
def site(tmp_path):
    """A folder with two working backends, of which alpha has the higher priority."""
    for name, priority in (("alpha", 200), ("beta", 100)):
        add_backend(tmp_path, name, f"priority={priority}, min_version='2.0', aliases=['py{name}']")
    return tmp_path


def add_backend(site, name, options="", framework="__version__ = '2.1'", hooks=CORE):
    if framework is not None:
        write(site / f"{name}_framework.py", framework + "\nclass Tensor: pass")
    write(site / f"{name}_hooks.py", hooks)
    write(
        site / f"{name}_backend.py",
        f"""
        from xbackend import Descriptor
        DESCRIPTOR = Descriptor(framework="{name}_framework", hooks=["{name}_hooks"],
                                install_hint="pip install {name}", {options})
        """,
    )
    install(site, "xbackend.backends", name, f"{name}_backend:DESCRIPTOR")


def said(site, source, backend=""):
    """Return what `source` prints, or the kind and the message of the error that it raises."""
    program = f"""{NO_REAL_FRAMEWORK}
import xbackend
try: exec({source!r})
except xbackend.XBackendError as error: print(type(error).__mro__[2].__name__, error)
"""
    return python(program, PYTHONPATH=site, XBACKEND=backend).strip()


SHOW = "xb = xbackend.get({}); print(xb.name, '|', xb.reason)"


@pytest.mark.parametrize(
    ("before", "arguments", "variable", "expected"),
    [
        ("", "", "  ", "alpha | the highest-priority framework installed"),
        ("import beta_framework", "", "", "beta | the only framework already imported"),
        (
            "import beta_framework, alpha_framework",
            "",
            "",
            "alpha | the highest-priority framework already imported",
        ),
        ("import alpha_framework", "", " PyBeta ", "beta | set by XBACKEND=PyBeta"),
        ("", "' BETA'", "alpha", "beta | requested by name"),
        (
            "import beta_framework as b",
            "like={'x': [b.Tensor()]}",
            "alpha",
            "beta | the framework of the object given as like=",
        ),
        (
            "import beta_framework; xbackend.get(); import alpha_framework",
            "",
            "",
            "beta | the only framework already imported",
        ),
    ],
)
def test_the_order_of_choice(site, before, arguments, variable, expected):
    assert said(site, f"{before}\n{SHOW.format(arguments)}", variable) == expected


def test_only_the_chosen_backend_is_imported(site):
    source = "xbackend.get('beta').worker_info(); print([m for m in sys.modules if 'alpha' in m])"
    assert said(site, source) == "['alpha_backend']"


@pytest.mark.parametrize(
    ("framework", "expected"),
    [
        (None, "not installed. Install it with: pip install gamma"),
        ("raise OSError('libcuda.so is missing')", "importing it failed with OSError: libcuda.so"),
        ("import its_dependency", "is installed, but importing it failed"),
        ("__version__ = '1.13.1'", "1.13.1 is too old: the gamma backend needs 2.0 or newer"),
    ],
)
def test_an_explicit_request_never_falls_back(site, framework, expected):
    add_backend(site, "gamma", "min_version='2.0'", framework)
    output = said(site, "xbackend.get()", "gamma")
    assert output.startswith("ImportError")
    assert expected in output


@pytest.mark.parametrize(
    "version", ["2.0.0rc1", "2.0.0.dev1", "2.0.0+cu126", "10.0", "0.0.0", "odd"]
)
def test_versions_that_are_fine(site, version):
    add_backend(site, "gamma", "min_version='2.0'", f"__version__ = {version!r}")
    assert said(site, "print(xbackend.get('gamma').version)") == version


def test_bad_requests(site):
    assert said(site, "xbackend.get()", "btea").startswith(
        "ValueError XBACKEND='btea' is not a backend. Installed: alpha, beta"
    )
    assert said(site, "xbackend.get('btea')").endswith("Did you mean 'beta'?")
    assert "holds no tensor or model" in said(site, "xbackend.get(like=[1])")
    both = "import alpha_framework as a, beta_framework as b\n"
    assert "mixes frameworks" in said(site, both + "xbackend.get(like=[a.Tensor(), b.Tensor()])")
    assert "belongs to beta" in said(site, both + "xbackend.get('alpha', like=b.Tensor())")


def test_no_framework(tmp_path):
    assert "No framework is installed. Install one: pip install torch" in said(
        tmp_path, "xbackend.get()"
    )


def test_an_automatic_choice_warns_when_it_passes_one_over(site):
    write(site / "alpha_framework.py", "raise OSError('broken')")
    output = said(site, SHOW.format(""))
    assert "Using beta instead" in output
    assert output.endswith("beta | the highest-priority framework installed that loads")


def test_threads_get_one_backend(site):
    write(site / "alpha_framework.py", "import time; time.sleep(0.2)")
    source = """
from concurrent.futures import ThreadPoolExecutor
print(len(set(ThreadPoolExecutor(8).map(lambda _: xbackend.get(), range(8)))))
"""
    assert said(site, source) == "1"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "def xb_seed(",
            "def xb_sead(",
            "xb_sead in gamma_hooks is not a hook. Did you mean 'xb_seed'?",
        ),
        ("@hookimpl\ndef xb_seed(", "def xb_seed(", "xb_seed in gamma_hooks lacks the"),
        (
            "@hookimpl\ndef xb_seed(",
            "def seed(",
            "gamma backend lacks required hooks of the core group: xb_seed",
        ),
        ("(seed: int)", "(seed: int = 0)", "'seed' of xb_seed in gamma_hooks has a default"),
        ("(seed: int)", "(*, seed: int)", "'seed' of xb_seed in gamma_hooks is keyword-only"),
        ("(seed: int)", "(value: int)", "'value' of xb_seed in gamma_hooks is not one of"),
        (
            "@hookimpl",
            "@hookimpl\ndef xb_leave(): pass\n@hookimpl",
            "required hooks of the dist group",
        ),
    ],
)
def test_faulty_hooks_are_rejected_at_load(site, old, new, expected):
    add_backend(site, "gamma", hooks=CORE.replace(old, new, 1))
    assert expected in said(site, "xbackend.get('gamma')")


def test_a_missing_group_is_unsupported(site):
    for source in (
        "xb.dist",
        "xb.train",
        "xbackend.Loader(xb, [1], 1)",
        "xbackend.Checkpoints(xb, 'c')",
    ):
        assert said(site, f"xb = xbackend.get(); {source}").startswith(
            "NotImplementedError The alpha"
        )


def test_broken_plugins_harm_no_other(site):
    install(site, "xbackend.backends", "absent", "no_such_module:DESCRIPTOR")
    add_backend(site, "future", "api_version=99")
    install(site, "xbackend.plugins", "half", "half")
    write(
        site / "half.py",
        """
        from xbackend import hookimpl
        @hookimpl
        def xb_devices(): return []
        @hookimpl
        def xb_unwarp(model): pass
        """,
    )
    output = said(site, "print(xbackend.get().devices())")
    assert "plugin 'half' is left out" in output
    assert output.endswith("['cpu']")
    assert "no_such_module" in said(site, "xbackend.get('absent')")
    assert "upgrade xbackend" in said(site, "xbackend.get('future')")


def test_an_extension_joins_every_backend(site):
    install(site, "xbackend.plugins", "ema", "ema")
    write(
        site / "ema.py",
        """
        from xbackend import hookimpl

        class Ema:
            def __init__(self, model): self.average = model

        @hookimpl
        def xb_unwrap(model):
            return model.average if isinstance(model, Ema) else None

        @hookimpl(wrapper=True)
        def xb_seed(seed):
            print("seed", seed, end=" ")
            return (yield)
        """,
    )
    source = """
from ema import Ema
for name in ("alpha", "beta"):
    xbackend.get(name).seed(3)
    print(xbackend.get(name).unwrap(Ema(Ema("model"))))
"""
    assert said(site, source) == "seed 3 model\nseed 3 model"


def test_doctor_survives_a_crashing_framework(site):
    add_backend(site, "gamma", framework="import os, signal; os.kill(os.getpid(), signal.SIGSEGV)")
    install(site, "xbackend.plugins", "gone", "no_such_module")
    options = {"PYTHONPATH": site, "XBACKEND": "", "RANK": 1, "WORLD_SIZE": 2}
    done = run("-m", "xbackend", "doctor", "--json", **options)
    report = json.loads(done.output)
    assert done.code == 0
    assert "SIGSEGV" in report["backends"]["gamma"]["problem"]
    assert report["backends"]["beta"]["devices"] == ["cpu"]
    assert report["chosen"] == {
        "name": "alpha",
        "reason": "the highest-priority framework installed",
    }
    assert (report["launcher"]["rank"], report["plugins"]["gone"][:8]) == (1, "left out")
    done = run("-m", "xbackend", "doctor", **{**options, "XBACKEND": "gamma", "RANK": "x"})
    assert done.code == 1
    assert "Chosen:   none (Loading it crashes" in done.output
    assert "Launcher: RANK='x'" in done.output


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("run -n 2 absent.py", "The script absent.py does not exist."),
        ("run -n 0 beta_hooks.py", "-n must be a whole number from 1 up"),
        ("run --nodes 2 beta_hooks.py", "needs --nodes, --node-rank and --master"),
        ("run --master 127.0.0.1 beta_hooks.py", "must be written host:port"),
        ("run beta_hooks.py", "does not implement the dist hooks"),
        ("check", "names no test harness"),
    ],
)
def test_command_line_errors_are_one_message(site, words, expected):
    done = run("-m", "xbackend", *words.split(), cwd=site, PYTHONPATH=site, XBACKEND="beta")
    assert (done.code, done.output.count("\n")) == (1, 1)
    assert expected in done.output
