"""The record of the public interface. Running this, as `make interface` does, rewrites it."""

from __future__ import annotations

import os
from pathlib import Path

import c_interface
import python_interface

ROOT = Path(__file__).resolve().parents[2]
FILE = Path(__file__).with_name("baseline.txt")
HEADING = (
    "# gocomm's public interface, format 1. Each line is a promise. Written by: make interface"
)

Facts = dict[str, str]


def _of_go() -> Facts:
    names = c_interface.output("go", "run", "./tests/interface/gonames", cwd=ROOT)
    return dict(line.split(": ", 1) for line in names.splitlines())


PARTS = {
    "c": lambda: c_interface.of_header(ROOT / "include/gocomm.h"),
    "library": lambda: c_interface.of_library(Path(os.environ["GOCOMM_LIBRARY"])),
    "python": lambda: python_interface.of_package(ROOT / "bindings/python/gocomm"),
    "go": _of_go,
}


def recorded(part: str) -> Facts:
    heading, *lines = FILE.read_text().splitlines()
    if heading != HEADING:
        raise ValueError(f"{FILE} has another format: {heading}")
    ours = [line.removeprefix(f"{part} ") for line in lines if line.startswith(f"{part} ")]
    return dict(line.split(": ", 1) for line in ours)


def breaks(old: Facts, new: Facts) -> list[str]:
    """What old promised, and new does not keep. An addition breaks nothing."""
    found = []
    for name, was in old.items():
        if name not in new:
            found.append(f"{name}: gone")
        elif new[name] != was and not python_interface.accepts_every_call(new[name], was):
            found.append(f"{name}: was {was}, is {new[name]}")
    return found


def rewrite() -> None:
    lines = [HEADING]
    for part, describe in PARTS.items():
        facts = describe()
        lines += [f"{part} {name}: {facts[name]}" for name in sorted(facts)]
        for change in breaks(recorded(part) if FILE.exists() else {}, facts):
            print(f"This breaks programs: {part} {change}")
    FILE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    rewrite()
