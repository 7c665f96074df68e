"""Describes the Python interface, and says which signatures can stand in for which.

It reads the source and imports nothing, so it needs none of the extras.
"""

from __future__ import annotations

import ast
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import griffe

# Only the package makes these, as it does its dataclasses, so their constructors may change.
_HANDED_OUT = {"Comm", "Comms", "Request"}
_PROTOCOLS = {"__enter__", "__exit__", "__await__", "__iter__", "__getitem__", "__len__"}
_KINDS = {
    griffe.ParameterKind.positional_only: Parameter.POSITIONAL_ONLY,
    griffe.ParameterKind.positional_or_keyword: Parameter.POSITIONAL_OR_KEYWORD,
    griffe.ParameterKind.var_positional: Parameter.VAR_POSITIONAL,
    griffe.ParameterKind.keyword_only: Parameter.KEYWORD_ONLY,
    griffe.ParameterKind.var_keyword: Parameter.VAR_KEYWORD,
}


class _Source(str):
    __repr__ = str.__str__


def _signature(function: Any) -> str:
    parameters = []
    for it in function.parameters:
        plain = it.default is None or it.kind.name.startswith("var_")
        default = Parameter.empty if plain else _Source(it.default)
        parameters.append(Parameter(it.name, _KINDS[it.kind], default=default))
    return f"{'async ' * ('async' in function.labels)}def {Signature(parameters)}"


def _describe(name: str, thing: Any, facts: dict[str, str]) -> None:
    if thing.is_function:
        facts[name] = _signature(thing)
    elif thing.is_class:
        facts[name] = "class"
        for base in [base for it in (thing, *thing.mro()) for base in it.bases]:
            path = getattr(base, "canonical_path", base)
            short = path.rpartition(".")[2]
            if not path.startswith("gocomm."):
                facts[f"{name} derives from {path}"] = "yes"
            elif short in thing.package.exports:
                facts[f"{name} derives from {short}"] = "yes"
        made_here = thing.name in _HANDED_OUT or "dataclass" in thing.labels
        for key, member in thing.all_members.items():
            if key[0] != "_" or key in _PROTOCOLS or (key == "__init__" and not made_here):
                _describe(f"{name}.{key}", member, facts)
    elif "class-attribute" not in thing.labels and thing.name.isupper():
        facts[name] = f"constant {thing.value}"
    else:
        facts[name] = "attribute"


def of_package(directory: Path) -> dict[str, str]:
    package = griffe.load(directory.name, search_paths=[directory.parent], allow_inspection=False)
    facts: dict[str, str] = {}
    parts = [it for it in package.members.values() if not it.is_alias and it.is_module]
    for module in [package, *(part for part in parts if part.name[0] != "_")]:
        if module.exports is None:
            raise ValueError(f"{module.path} is public, so it needs an __all__")
        for name in module.exports:
            thing = module[name]
            _describe(f"{module.path}.{name}", getattr(thing, "final_target", thing), facts)
    return facts


def _parse(signature: str) -> tuple[list[str], set[str], dict[str, str | None], set[str]]:
    """The positional parameters, those with a keyword, the defaults, and * and **."""
    function: Any = ast.parse(signature.replace("def ", "def f", 1) + ": pass").body[0]
    args = function.args
    positional = [it.arg for it in args.posonlyargs + args.args]
    given = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    names = positional + [it.arg for it in args.kwonlyargs]
    defaults = {name: value and ast.unparse(value) for name, value in zip(names, given)}
    rest = {star for star, it in (("*", args.vararg), ("**", args.kwarg)) if it}
    return positional, set(names[len(args.posonlyargs) :]), defaults, rest


def accepts_every_call(new: str, old: str) -> bool:
    """Whether each call that fits the old signature fits the new one, and means the same."""
    if "def (" not in old or old.partition("(")[0] != new.partition("(")[0]:
        return False
    old_places, old_keywords, old_defaults, old_rest = _parse(old)
    places, keywords, defaults, rest = _parse(new)
    return (
        (places if "*" in old_rest else places[: len(old_places)]) == old_places
        and keywords >= old_keywords
        and rest >= old_rest
        and all(defaults[name] == value for name, value in old_defaults.items() if value)
        and all(value or name in old_defaults for name, value in defaults.items())
    )
