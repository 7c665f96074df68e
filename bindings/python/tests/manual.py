"""Finds and runs the manual's fragments of Python."""

import re

import gocomm
from ranks import ROOT


def fragment(page, words):
    """The one block of a page that has these words."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (found,) = [block for block in blocks if words in block]
    return found


def run(code, **names):
    """Return the names that the code leaves."""
    names["gocomm"] = gocomm
    exec(code, names)
    return names
