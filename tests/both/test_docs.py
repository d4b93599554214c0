"""The code in the docs runs, and what is generated there is current."""

import re
import runpy

import pytest

from programs import ROOT, run, write

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|toml)\n(.*?)^```", page.read_text(), re.M | re.S)


def script(page):
    kept = [
        code for kind, code in blocks(page) if kind == "python" and not code.startswith("# file")
    ]
    return "\n".join(kept)


@pytest.mark.parametrize("page", [*filter(script, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    done = run(write(tmp_path / "page.py", script(page)), cwd=tmp_path)
    assert done.code == 0, done.output


def test_the_backend_in_the_docs_passes_the_contract(tmp_path):
    for _, code in blocks(ROOT / "docs" / "backends.md"):
        if name := re.match(r"# file: (.+)", code):
            write(tmp_path / "source" / name[1], code)
    options = ["--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    done = run("-m", "pip", "install", *options, tmp_path / "source")
    assert done.code == 0, done.output
    done = run("-m", "xbackend", "check", XBACKEND="toy", PYTHONPATH=tmp_path / "site")
    assert done.code == 0, done.output


def test_the_support_table_is_current():
    generator = runpy.run_path(ROOT / "docs" / "support_table.py")
    assert generator["page"]() == generator["PAGE"].read_text()


def test_both_readmes_give_the_same_commands():
    english, chinese = (
        re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES[:2]
    )
    assert english == chinese != []
