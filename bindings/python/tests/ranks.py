"""Runs a test's function in real processes, one for each rank.

The processes are forked from a server that has imported gocomm but never used it.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import cloudpickle

import gocomm

ROOT = Path(__file__).resolve().parents[3]
DEADLINE = 60  # for anything that a test waits for; a call's own default is shorter
KILLED = "killed by SIGKILL"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["cloudpickle", "gocomm", "numpy", "pytest"])


def until(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


def post(name):
    """Tell the test and its ranks that something has happened, without using gocomm."""
    Path(name).touch()


def reach(*names):
    until(lambda: all(map(os.path.exists, names)), names)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def process_state(pid):
    """The letter that ps shows, or Z for a process that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def _main(work, directory, pipe):
    os.setpgid(0, 0)
    os.chdir(directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = True, cloudpickle.loads(work)()
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(cloudpickle.dumps(outcome))


class Process:
    def __init__(self, function):
        self._pipe, theirs = _context.Pipe(duplex=False)
        work = cloudpickle.dumps(function)
        self._process = _context.Process(target=_main, args=(work, os.getcwd(), theirs))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def outcome(self, deadline):
        if not self._pipe.poll(max(0, deadline - time.monotonic())):
            return False, "it is still running"
        try:
            return cloudpickle.loads(self._pipe.recv_bytes())
        except EOFError:
            self._process.join(DEADLINE)
            code = self._process.exitcode
            how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            return code in (-signal.SIGKILL, -signal.SIGTERM), how

    def result(self):
        return results([self])[0]

    def signal(self, number):
        os.kill(self.pid, number)

    def end(self):
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join(DEADLINE)
        self._pipe.close()


def results(processes):
    """What each returned, or how it was killed. It fails with the traceback of each that raised."""
    deadline = time.monotonic() + DEADLINE
    outcomes = [process.outcome(deadline) for process in processes]
    failures = [f"process {i}: {text}" for i, (ok, text) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


class Job:
    """One rendezvous and its processes."""

    def __init__(self, transport):
        self.transport = transport
        self._settings = {"transports": transport, "timeout": DEADLINE / 2}
        self._cleanup = contextlib.ExitStack()

    def spawn(self, function):
        """Start function() in a process that has not used gocomm yet."""
        process = Process(function)
        self._cleanup.callback(process.end)
        return process

    def meet(self, size, **settings):
        """Serve a rendezvous, and return the settings that reach it."""
        self.rendezvous = self._cleanup.enter_context(gocomm.Rendezvous(size=size))
        self._settings.update(address=self.rendezvous.ticket, size=size, **settings)
        return dict(self._settings)

    def add(self, rank, function, **settings):
        """Start function(comm) in a process that asks for that rank."""
        settings = {**self._settings, "rank": rank, **settings}

        def member():
            with gocomm.init(**settings) as comm:
                return function(comm)

        return self.spawn(member)

    def start(self, size, function, **settings):
        self.meet(size, **settings)
        return [self.add(rank, function) for rank in range(size)]

    def run(self, size, function, **settings):
        return results(self.start(size, function, **settings))

    def close(self):
        self._cleanup.close()


def command(*args, timeout=DEADLINE, **options):
    """Run a program to its end, and return its status and its output."""
    return subprocess.run(
        list(map(str, args)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )


def python(code, **options):
    """Run code in a new interpreter, and return its output."""
    done = command(sys.executable, "-c", code, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout
