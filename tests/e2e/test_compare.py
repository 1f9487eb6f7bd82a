"""`lockstep compare`, and the sweep that makes its runs."""

import os
import subprocess
from html.parser import HTMLParser

import pytest
from runner import ROOT, metrics

RECIPE = {"hidden": 4, "data": "synthetic", "val_data": "synthetic", "synthetic_samples": 16}
RECIPE |= {"synthetic_shape": "1x4x4", "batch": 8, "steps": 8, "lr": 0.1, "metrics": "f1"}
MARKUP = """<script>alert("a & b")<\\script> '"""


@pytest.fixture(scope="module")
def runs(lockstep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    changes = {"base": {}, "ranks": {"np": 2}, "short": {"stop_at_step": 3}}
    changes[MARKUP] = {"lr_factor": "*:0.5@4"}
    for name, change in changes.items():
        lockstep.train(folder / name, **RECIPE | change)
    return [folder / name for name in changes]


def test_it_gives_the_options_the_metrics_and_the_parting(lockstep, runs):
    found = lockstep.json("compare", *runs)["runs"]
    assert [run["options"] for run in found] == [{"lr-factor": x} for x in ("", "", "", "*:0.5@4")]
    # The fifth update is the first to differ, and the sixth step's loss shows it.
    assert [run["parts_at_step"] for run in found] == [None, None, None, 6]
    for path, run in zip(runs, found, strict=True):
        assert run["last"] == metrics(path, "val")[-1]
        assert run["best"] == min(metrics(path, "val"), key=lambda line: line["loss"])
    text = lockstep("compare", *runs).stdout
    for part in ("--lr-factor", "best f1", "3 of 8", "at step 6: its loss", "states are identical"):
        assert part in text


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_stands_alone_and_keeps_names_as_text(lockstep, runs, tmp_path):
    for _ in range(2):
        lockstep("compare", *runs, html=tmp_path / "runs.html")
    page = Page(tmp_path / "runs.html")
    assert [x for x in page.tags if x[0] == "script" or {"src", "href"} & x[1].keys()] == []
    assert {str(runs[-1]), "training loss", "validation f1"} <= set(page.texts)
    curves = [attributes["d"] for _, attributes in page.tags if attributes.get("class") == "curve"]
    assert len(curves) == 6 * 4 and [d.count("L") for d in curves[:4]] == [7, 7, 2, 7]
    (tmp_path / "mine.html").write_text("notes")
    assert "--overwrite" in lockstep.refusal("compare", *runs, html=tmp_path / "mine.html")


def test_a_run_that_has_not_saved_is_left_out_but_a_wrong_name_is_not(lockstep, runs, tmp_path):
    assert "left out" in lockstep("compare", tmp_path, runs[0]).stderr
    lockstep.refusal("compare", tmp_path)
    lockstep.refusal("compare", runs[0], tmp_path / "missing")


def sweep_task(tmp_path, task, last, *words):
    """Runs jobs/sweep.sbatch with an srun that prints its arguments, one a line."""
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\necho 0 > "$LOCKSTEP_STATUS_FILE"\n')
    srun.chmod(0o755)
    array = {"JOB_ID": 1, "TASK_ID": task, "TASK_MIN": 0, "TASK_MAX": last}
    env = {f"SLURM_ARRAY_{name}": str(value) for name, value in array.items()}
    env |= {"SLURM_CPUS_PER_TASK": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", ROOT / "jobs/sweep.sbatch", *words]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def test_a_sweep_has_a_task_and_a_folder_for_each_combination(tmp_path):
    values = ["a/b.h5", "a%2Fb.h5", "$(x) *,y"]
    words = ["r.ini", "--sweep", "mean", "-1", "2", "--out", "o", "--sweep", "data", *values]
    tasks = [sweep_task(tmp_path, task, 6, *words).stdout.splitlines()[4:] for task in range(7)]
    assert [task[:-1] for task in tasks[:6]] == [
        ["train", "r.ini", f"--mean={mean}", f"--data={data}", "--out"]
        for data in values
        for mean in (-1, 2)
    ]
    assert len({task[-1] for task in tasks[:6]}) == 6 and tasks[6] == []
    assert tasks[0][-1] == "o/mean--1_data-a%2Fb.h5"
    assert "--array=0-5" in sweep_task(tmp_path, 0, 3, *words).stderr
    assert "twice" in sweep_task(tmp_path, 0, 3, *["--sweep", "lr", "1"] * 2).stderr
    assert "has no values" in sweep_task(tmp_path, 0, 3, "--sweep", "lr", "--out", "o").stderr
