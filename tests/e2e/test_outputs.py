"""What --out may replace, and what a run of a released format may lose."""

import shutil

import numpy as np
import pytest
from faults import steps_on_disk, tiny, write_samples
from files import write_hdf5, write_safetensors
from runner import ROOT


@pytest.fixture(scope="module")
def project(lockstep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_samples(folder / "new.h5", seed=1)
    lockstep("pack", data="new.h5", out="packed.h5", cwd=folder)
    lockstep.train("run", cwd=folder, **tiny(data="packed.h5", steps=1))
    return folder


PREDICT = ["predict", "run", "--data", "new.h5"]
EXPORT = ["export", "run"]
PACK = ["pack", "--data", "new.h5"]


@pytest.mark.parametrize(
    ("command", "out"),
    [(PREDICT, "a.csv"), (PREDICT, "a.h5"), (EXPORT, "a.safetensors"), (PACK, "b.h5")],
)
def test_a_command_replaces_its_own_output_but_no_other_file_like_it(
    lockstep, project, command, out
):
    (project / f"{out}.partial").write_text("a download")
    lockstep(*command, out=out, cwd=project)
    shutil.copyfile(project / out, project / f"copy-{out}")
    lockstep(*command, out=out, cwd=project)
    assert "--overwrite" in lockstep.refusal(*command, out=f"copy-{out}", cwd=project)
    assert (project / f"{out}.partial").read_text() == "a download"


def test_any_other_file_is_replaced_only_on_request(lockstep, project):
    write_safetensors(project / "theirs.safetensors", {"w": np.ones(2)})
    write_hdf5(project / "theirs.h5", input=np.ones(2), output=np.ones(2))
    lockstep(*PREDICT, out="edited.csv", cwd=project)
    with open(project / "edited.csv", "a") as file:
        file.write("row 3 is wrong\n")
    for command, out in [
        (EXPORT, "theirs.safetensors"),
        (PACK, "theirs.h5"),
        (PREDICT, "theirs.h5"),
        (PREDICT, "edited.csv"),
    ]:
        before = (project / out).read_bytes()
        assert "--overwrite" in lockstep.refusal(*command, out=out, cwd=project)
        assert (project / out).read_bytes() == before
    lockstep(*PREDICT, out="edited.csv", overwrite=True, cwd=project)
    assert "wrong" not in (project / "edited.csv").read_text()


@pytest.mark.parametrize("out", ["packed.h5", "run/recipe.ini", "run/checkpoints/step-00000009.h5"])
def test_a_runs_data_and_records_are_never_replaced(lockstep, project, out):
    assert "would overwrite" in lockstep.refusal(*PREDICT, out=out, overwrite=True, cwd=project)


def test_the_inputs_of_a_moved_run_are_never_replaced(lockstep, project, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    for name in ("train.h5", "val.h5", "new.h5"):
        write_samples(old / name)
    lockstep("export", project / "run", out=old / "w.safetensors")
    options = tiny(data="train.h5", val_data="val.h5", init_from="w.safetensors", steps=1)
    lockstep.train("run", cwd=old, **options)
    old.rename(new)
    for run in ("run", "run/best.h5", "run/checkpoints/step-00000001.h5"):
        assert "an input" in lockstep.refusal("export", run, out="w.safetensors", cwd=new)
    assert "an input" in lockstep.refusal(*PREDICT, out="val.h5", overwrite=True, cwd=new)


@pytest.mark.parametrize("version", [1, 2])
def test_the_checkpoints_of_a_released_run_stay_until_keep_is_given(lockstep, tmp_path, version):
    run = shutil.copytree(ROOT / f"tests/fixtures/format-{version}", tmp_path / "run")
    lockstep.train(run, checkpoint_every=1, stop_at_step=18)
    assert steps_on_disk(run) == [12, 16, 17, 18]
    assert list(run.glob("*.original")) + list(run.glob("best-*")) == []
    lockstep.train(run, keep=1)
    assert steps_on_disk(run) == [20]
