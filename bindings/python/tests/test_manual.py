"""The manual's whole programs run, and its links lead somewhere.

The pages of the integrations keep most of theirs in examples/, which their own tests run.
test_manual_fragments.py and test_torch_manual.py run the Python that is less than a program.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from libraries import require
from manual import fragment
from ranks import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON = r"```python\n((?:# \S+\n)?import [^`]*gocomm\.init\(.*?)```"
C = r"```c\n(#include <gocomm\.h>.*?)```"


def programs(pattern):
    return [
        pytest.param(program, id=f"{page.name}-{number}")
        for page in PAGES
        for number, program in enumerate(re.findall(pattern, page.read_text(), re.DOTALL))
        if not re.search(r"import (cupy|torch)|mpi4py|<(mpi|cuda\w*)\.h>", program)
    ]


def run(*program):
    done = command("gocomm", "run", "-n", 3, "--", *program)
    assert done.returncode == 0, done.stdout


def test_the_programs_are_found():
    assert len(programs(PYTHON)) >= 5
    assert programs(C)


@pytest.mark.parametrize("program", programs(PYTHON))
def test_a_python_program_runs(program):
    run(sys.executable, "-c", program)


def test_the_dask_program_runs():
    require("distributed")
    Path("program.py").write_text(fragment("dask.md", "import"))
    done = command(sys.executable, "program.py", timeout=170)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("program", programs(C))
def test_a_c_program_runs(program):
    Path("program.c").write_text(program)
    lib = Path(os.environ["GOCOMM_LIBRARY"]).parent
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-Wl,-rpath,{lib}"]
    built = command("cc", *flags, "program.c", f"-L{lib}", "-lgocomm")
    assert built.returncode == 0, built.stdout
    run("./a.out")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
