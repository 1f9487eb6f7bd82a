"""The files that a check leaves. Each result is on the disk as soon as it is known."""

import json
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from check_process import Json, Run

Status = Literal["passed", "FAILED", "UNFINISHED", "INCONCLUSIVE", "SKIPPED"]

FILES = [
    "verdicts.txt",
    "machine.txt",
    "plans.txt",
    "ops.jsonl",
    "failures.jsonl",
    "timings.txt",
    "log.txt",
]
MOST_FILE_BYTES = 15 << 20
MOST_LOG_CHARACTERS = 48_000


@dataclass
class Verdict:
    status: Status
    detail: str = ""
    # Names of the op and plans at fault, or of the last op. None where no kernel can be to blame.
    clue: str | None = None
    # Whether the case passed with each value of --kernels that has been tried.
    retries: dict[str, bool] = field(default_factory=dict)

    def cures(self) -> list[str]:
        return [kernels for kernels, passed in self.retries.items() if passed]

    def text(self) -> str:
        lines = [f"{self.status}: {self.detail}" if self.detail else self.status]
        if cures := self.cures():
            lines.append("cured by --kernels " + ", and by ".join(cures))
        if others := [kernels for kernels, passed in self.retries.items() if not passed]:
            lines.append("not cured by --kernels " + ", nor by ".join(others))
        if self.clue is not None and not self.retries:
            lines.append("no retry with other --kernels has finished")
        return "\n".join(lines).replace("\n", "\n    ")


def shortened(text: str, most: int) -> str:
    """Keeps more of the end, where errors and the last op are."""
    if len(text) <= most:
        return text
    return (
        f"{text[: most // 4]}\n[{len(text) - most} characters left out]\n{text[most // 4 - most :]}"
    )


class Report:
    def __init__(self, folder: Path):
        self.folder = folder
        self.heading = ""
        self.ending = "The check has not finished."
        self.verdicts: dict[str, Verdict] = {}
        self.lock = threading.RLock()
        folder.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            (folder / name).write_text("")

    def append(self, name: str, text: str) -> None:
        data = f"{text}\n".encode()
        with self.lock, (self.folder / name).open("ab") as file:
            if file.tell() + len(data) <= MOST_FILE_BYTES:
                file.write(data)
            else:
                print(f"{name} is full, so {len(data)} bytes are left out", flush=True)

    def append_json(self, name: str, record: Json) -> None:
        self.append(name, json.dumps(record))

    def log(self, case: str, run: Run) -> None:
        ending = f"exit {run.exit_code}" if run.ending == "exited" else f"killed ({run.ending})"
        # Results in JSON go to the other files.
        stdout = [line for line in run.stdout.splitlines() if not line.startswith("{")]
        most = MOST_LOG_CHARACTERS // (6 if run.succeeded else 1)
        outputs = [shortened(text, most) for text in ["\n".join(stdout), run.stderr] if text]
        lines = [f"=== {case}: {ending} after {run.seconds:.1f} s", f"$ {run.command}", *outputs]
        self.append("log.txt", "\n".join(lines))

    def set_heading(self, heading: str) -> None:
        with self.lock:
            self.heading = heading
            self.write_verdicts()
            print(heading, flush=True)

    def set_verdict(self, case: str, verdict: Verdict) -> None:
        with self.lock:
            self.verdicts[case] = verdict
            self.write_verdicts()
            print(f"{case}: {verdict.text()}", flush=True)

    def write_verdicts(self) -> None:
        lines = [f"{case}: {verdict.text()}" for case, verdict in self.verdicts.items()]
        text = "\n".join([self.heading, "", *lines, "", self.ending, ""])
        # By a rename, so that the file is whole whenever the machine is taken away.
        draft = self.folder / "verdicts.new"
        draft.write_bytes(text.encode())
        draft.replace(self.folder / "verdicts.txt")

    def close(self, seconds: float) -> bool:
        """Whether the check passed."""
        statuses = [verdict.status for verdict in self.verdicts.values()]
        counts = [f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)]
        self.ending = f"{', '.join(counts)}, in {seconds:.0f} s."
        self.write_verdicts()
        print(f"{self.ending} The results are in {self.folder}")
        return "FAILED" not in statuses and "UNFINISHED" not in statuses
