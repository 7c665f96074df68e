"""pip install, from a directory and from git, into a new venv. Run with: pytest -m install"""

import os
import shutil
import sys

import pytest

import gocomm
from ranks import ROOT, command

pytestmark = [pytest.mark.install, pytest.mark.timeout(1500)]


def output(*args, **options):
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "GOCOMM_LIBRARY")}
    done = command(*args, env=outside, timeout=1200, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("source", [".", f"git+{ROOT.as_uri()}"], ids=["directory", "git"])
def test_pip_install(source, tmp_path):
    scripts = tmp_path / "venv/bin"
    output(sys.executable, "-m", "venv", scripts.parent)
    output(scripts / "pip", "install", source, cwd=ROOT)

    [package] = scripts.parent.glob("lib/*/site-packages/gocomm")
    for file in ("py.typed", "include/gocomm.h", "lib/libgocomm.so.0", "bin/gocomm"):
        assert (package / file).is_file()
    [wheel] = package.parent.glob(f"gocomm-{gocomm.__version__}.dist-info/WHEEL")
    assert "Tag: py3-none-linux_" in wheel.read_text()
    assert gocomm.__version__ in output(scripts / "gocomm", "version")

    shutil.copy(ROOT / "examples/hello.py", tmp_path)
    printed = output(scripts / "gocomm", "run", "-n", "2", "--", scripts / "python", "hello.py")
    assert printed.count("allreduce: [2.0, 1.0] (checked)") == 2
