"""lockstep.train()"""

import codecs
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]

_STOPPED_WITH_CHECKPOINT = 75
_PR_SET_PDEATHSIG = 1
_KEPT_CHARACTERS = 1 << 16


class TrainError(RuntimeError):
    """The binary failed. docs/usage.md lists the exit codes."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


@dataclass(frozen=True)
class TrainResult:
    """A run as train() left it. The metrics cover its earlier jobs too."""

    out: Path
    steps: int
    finished: bool  # False after a time limit, a signal or stop_at_step
    checkpoint: Path
    state_hash: str
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl

    def series(self, key: str = "loss", kind: str = "train") -> dict[int, Any]:
        """One metric by step, such as series("accuracy", "val")."""
        return {x["step"]: x[key] for x in self.metrics if x["kind"] == kind and key in x}


def train(
    model_file: PathLike,
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    ranks: int = 1,
    *,
    program: PathLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> TrainResult:
    """Runs `lockstep train`, under mpirun if there are several ranks. The same call resumes.

    `weight_decay=0.1` is `--weight-decay 0.1`. A list is joined with commas, and None is left out.
    `program` is the binary; the default is $LOCKSTEP, or else `lockstep` on the PATH. `quiet` shows
    only warnings.

    Ctrl-C lets the run finish its step and save, and then raises KeyboardInterrupt. A second one
    ends the run at once. Raises TrainError with the binary's message if that fails.
    """
    for name in options.keys() & {"model", "json"}:
        raise TypeError(f"train() sets the option {name} itself")
    has_bar = not quiet and (sys.stdout.isatty() or "ipykernel" in sys.modules)
    given = {"model": model_file, "data": data, "out": out, "json": True}
    given |= {"progress": "bar" if has_bar else "lines"} | options
    command = [*_launcher(ranks), find_program(program), "train", *_arguments(given)]
    outcome = _run(command, quiet)
    with (Path(out) / "metrics.jsonl").open(encoding="utf-8") as lines:
        metrics = [json.loads(line) for line in lines]
    return TrainResult(
        out=Path(out),
        steps=outcome["step"],
        finished=outcome["finished"],
        checkpoint=Path(outcome["checkpoint"]),
        state_hash=outcome["state_hash"],
        metrics=metrics,
    )


def find_program(program: PathLike | None) -> str:
    name = os.fspath(program or os.environ.get("LOCKSTEP") or "lockstep")
    found = shutil.which(name)
    if found is None:
        raise FileNotFoundError(
            f"cannot find the program {name}. pip installs only the Python package: build the "
            "binary with make (docs/install.md), and put it on the PATH or name it in $LOCKSTEP"
        )
    return os.path.abspath(found)


def _launcher(ranks: int) -> list[str]:
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    if ranks == 1:
        return []
    if shutil.which("mpirun") is None:
        raise FileNotFoundError(f"{ranks} ranks need Open MPI's mpirun on the PATH")
    # mpirun would bind each of two ranks to a single core.
    return ["mpirun", "--bind-to", "none", "-np", str(ranks)]


def _text_of(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(_text_of, value))
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _arguments(options: Mapping[str, Any]) -> list[str]:
    given = {name.replace("_", "-"): x for name, x in options.items() if x is not None}
    return [f"--{name}={_text_of(value)}" for name, value in given.items()]


class _Console:
    """Copies the binary's log to sys.stdout, because a notebook does not show a child's output."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.tail = ""
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def follow(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stderr is not None
        while chunk := os.read(process.stderr.fileno(), 1 << 16):
            text = self.decoder.decode(chunk)
            self.tail = (self.tail + text)[-_KEPT_CHARACTERS:]
            if self.quiet:
                text = "".join(re.findall(r"^warning: .*\n", text, re.MULTILINE))
            elif not sys.stdout.isatty():  # a notebook cannot erase to the end of the line
                text = text.replace("\r\033[K", f"\r{' ' * 80}\r").replace("\033[K", "")
            print(text, end="", flush=True)
        process.wait()

    def error_message(self) -> str:
        """The binary's own message, without mpirun's notes after it. Else the last lines."""
        found = re.search(r"\blockstep: (.*?)(^-{20}|\Z)", self.tail, re.MULTILINE | re.DOTALL)
        return (found[1] if found else "\n".join(self.tail.splitlines()[-30:])).strip()


def _run(command: list[str], quiet: bool) -> Any:
    """Returns the JSON object that the binary prints."""
    console = _Console(quiet)
    prctl = ctypes.CDLL(None).prctl
    # A session of its own keeps the terminal's Ctrl-C from mpirun, which would kill the ranks. USR1
    # makes the run save and stop, also when Python dies, as at the restart of a notebook's kernel.
    with (
        tempfile.TemporaryFile() as stdout,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGUSR1)),
        ) as process,
    ):
        try:
            console.follow(process)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGUSR1)
            print("\nsaving and stopping; interrupt again to stop without saving", flush=True)
            console.follow(process)
            raise
        finally:
            if process.poll() is None:
                # The binary would save on TERM. mpirun needs TERM to end its ranks.
                process.send_signal(signal.SIGTERM if command[0] == "mpirun" else signal.SIGKILL)
                process.wait()
        stdout.seek(0)
        objects = [line for line in stdout if line.startswith(b"{")]
    code = process.returncode
    if code in (0, _STOPPED_WITH_CHECKPOINT) and objects:
        return json.loads(objects[-1])
    ending = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
    raise TrainError(f"lockstep {ending}: {console.error_message()}", code)
