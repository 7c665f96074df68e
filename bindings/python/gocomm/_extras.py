"""What the integrations say when their libraries are not installed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing_extra(name: str) -> Iterator[None]:
    """For the imports of gocomm.NAME, whose extra has the same name."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"gocomm.{name} needs its extra: pip install 'gocomm[{name}]' ({error})",
            name=error.name,
        ) from None
