"""Shares the process's one SIGTERM handler among the jobs that ask for it."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

_watchers: list[Callable[[], None]] = []
_previous: Any = signal.SIG_DFL


def on_main_thread() -> bool:
    """Python lets only that thread change a handler."""
    return threading.current_thread() is threading.main_thread()


class _Sigaction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _install(handler: Any) -> None:
    signal.signal(signal.SIGTERM, handler)
    if sys.version_info < (3, 10):
        # Later versions set SA_ONSTACK. Without it, a handler may overrun a goroutine's stack.
        libc, action = ctypes.CDLL(None), _Sigaction()
        if libc.sigaction(signal.SIGTERM, None, ctypes.byref(action)) == 0:
            action.flags |= 0x08000000
            libc.sigaction(signal.SIGTERM, ctypes.byref(action), None)


def _installed() -> bool:
    return signal.getsignal(signal.SIGTERM) is _handle


def _handle(number: int, _frame: object) -> None:
    if not _watchers:  # the last one went on a thread that could not restore the handler
        _install(_previous)
        signal.raise_signal(number)
    for watcher in _watchers.copy():
        watcher()


def watch(watcher: Callable[[], None]) -> None:
    global _previous
    _watchers.append(watcher)
    if not _installed():
        _previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        _install(_handle)


def unwatch(watcher: Callable[[], None]) -> None:
    if watcher in _watchers:
        _watchers.remove(watcher)
        _restore_if_unused()


def _restore_if_unused() -> None:
    if not _watchers and _installed() and on_main_thread():
        _install(_previous)


def _forget_in_child() -> None:
    """A forked child is no member, and SIGTERM must end it as usual."""
    _watchers.clear()
    _restore_if_unused()


os.register_at_fork(after_in_child=_forget_in_child)
