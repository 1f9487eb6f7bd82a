"""Runs a command so that no hang outlives its deadline, and no child outlives the command."""

import json
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Json = dict[str, Any]
Ending = Literal["exited", "hung", "out of time", "no longer needed"]

POLL_SECONDS = 0.02
# A process that is stuck inside the driver may ignore even SIGKILL.
KILL_SECONDS = 2
MOST_OUTPUT_BYTES = 8 << 20

# Once set, every deadline counts as passed.
interrupted = threading.Event()


def is_past(deadline: float) -> bool:
    return interrupted.is_set() or time.monotonic() >= deadline


def json_lines(text: str) -> list[Json]:
    """The lines that are JSON objects. NCCL and compute-sanitizer print to the same stream."""
    objects = []
    for line in text.splitlines():
        if line.startswith("{"):
            with suppress(json.JSONDecodeError):
                objects.append(json.loads(line))
    return objects


@dataclass
class Run:
    command: str
    ending: Ending
    exit_code: int | None
    seconds: float
    stdout: str
    stderr: str

    @property
    def succeeded(self) -> bool:
        return self.ending == "exited" and self.exit_code == 0

    @property
    def result(self) -> Json:
        return (json_lines(self.stdout) or [{}])[-1]


def session_members(session: int) -> list[int]:
    """Without zombies. mpirun gives each rank its own process group, but the session is shared."""
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # the process has just ended
            state, _, _, own_session = path.read_bytes().rpartition(b")")[2].split()[:4]
            if int(own_session) == session and state != b"Z":
                members.append(int(path.parent.name))
    return members


def read_end(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - MOST_OUTPUT_BYTES, 0))
        return file.read().decode(errors="replace")


class Process:
    """`env` is added to this program's environment. Output goes to files, which never block."""

    def __init__(self, command: list[str], env: dict[str, str], scratch: Path):
        self.command = shlex.join([*(f"{name}={value}" for name, value in env.items()), *command])
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        self.started = time.monotonic()
        with self.stdout.open("ab") as stdout, self.stderr.open("ab") as stderr:
            self.child = subprocess.Popen(
                command,
                env=os.environ | env,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                bufsize=0,
                start_new_session=True,
            )

    def has_exited(self) -> bool:
        # WNOWAIT keeps the id, and with it the session's, from reuse until finish().
        return os.waitid(os.P_PID, self.child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def send_line(self, line: str) -> None:
        assert self.child.stdin
        with suppress(BrokenPipeError):  # wait() then finds that it has exited
            self.child.stdin.write(f"{line}\n".encode())

    def results(self) -> list[Json]:
        return json_lines(read_end(self.stdout))

    def wait(
        self, deadline: float, silence: float, until: Callable[[], bool] = lambda: False
    ) -> Ending | None:
        """None if `until` came true. A process that prints nothing for `silence` seconds hangs."""
        printed, printed_at = 0, time.monotonic()
        while not until():
            if self.has_exited():
                return "exited"
            size = self.stdout.stat().st_size + self.stderr.stat().st_size
            if size != printed:
                printed, printed_at = size, time.monotonic()
            if time.monotonic() - printed_at > silence:
                return "hung"
            if is_past(deadline):
                return "out of time"
            time.sleep(POLL_SECONDS)
        return None

    def finish(self, ending: Ending) -> Run:
        """Kills whatever is left of the session."""
        now = time.monotonic()
        while (left := session_members(self.child.pid)) and time.monotonic() < now + KILL_SECONDS:
            for member in left:
                with suppress(ProcessLookupError):
                    os.kill(member, signal.SIGKILL)
            time.sleep(POLL_SECONDS)
        assert self.child.stdin
        self.child.stdin.close()
        outputs = read_end(self.stdout), read_end(self.stderr)
        return Run(self.command, ending, self.child.poll(), now - self.started, *outputs)
