"""The command for a real GPU must still work on the day that one is at hand."""

from programs import ROOT, python, selected_backend


def test_its_timings_run():
    source = f"""
        import runpy, sys
        sys.path += [{str(ROOT / "benchmarks")!r}, {str(ROOT / "tests" / "support")!r}]
        {"import simulated_torch" * (selected_backend() == "torch")}
        sys.argv[1:] = ["--only-timings", "--width=8", "--rounds=1"]
        runpy.run_path({str(ROOT / "benchmarks" / "gpu.py")!r}, run_name="__main__")
    """
    assert python(source).count(f"{selected_backend()} on simdev:0") == 3
