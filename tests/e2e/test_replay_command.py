"""`lockstep replay` computes a stretch again, and says whether it agrees with the run."""

import json
import shutil

import pytest
from faults import fault, tiny, write_samples
from runner import BUILD, ROOT, Lockstep, checkpoints


def contents(folder):
    files = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in files}


@pytest.fixture(scope="module")
def run(lockstep, tmp_path_factory):
    """With the checkpoints of steps 10, 15 and 20."""
    folder = tmp_path_factory.mktemp("run")
    options = tiny(checkpoint_every=5, precision="fp16", loss_scale=2**20, ema_decay=0.9)
    lockstep.train(folder, np=2, val_data="synthetic", val_every=5, **options)
    return folder


@pytest.mark.parametrize(
    ("steps", "layout", "expected"),
    [
        (None, {}, (15, 20, 1)),
        ("10:18", {"np": 3, "shard": "full", "recompute": "on"}, (10, 18, 1)),
        ("12:", {"threads": 2}, (10, 20, 2)),
        ("3:10", {"np": 2}, (0, 10, 1)),
    ],
)
def test_a_sound_run_agrees_on_any_layout_and_is_left_as_it_was(
    lockstep, run, steps, layout, expected
):
    before = contents(run)
    found = lockstep.json("replay", run, steps=steps, **layout)
    assert found["agrees"]
    assert (found["from_step"], found["to_step"], found["compared_checkpoints"]) == expected
    assert found["compared_steps"] == expected[1] - expected[0]
    assert contents(run) == before


def test_the_first_wrong_step_of_a_faulty_run_is_named(lockstep, tmp_path):
    # Six grains a step, and one more in each of the first three.
    faulty = Lockstep(BUILD / "lockstep-faulty", {"WRONG_FROM": str(3 + 12 * 6 + 1)})
    options = tiny(synthetic_samples=60, checkpoint_every=10, spot_check_every=0)
    faulty.train(tmp_path, **options)
    assert "steps 1 to 10 agree" in lockstep("replay", tmp_path, steps="0:10").stdout
    stdout = lockstep("replay", tmp_path, steps="10:20", np=2, expect=1).stdout
    assert "step 13 is the first that differs" in stdout


def test_an_edited_log_is_found_out(lockstep, run, tmp_path):
    log = shutil.copytree(run, tmp_path / "run") / "metrics.jsonl"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    next(line for line in lines if (line["kind"], line["step"]) == ("train", 17))["loss"] = 0.5
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    found = lockstep.json("replay", log.parent, expect=1)
    assert (found["agrees"], found["differing_step"]) == (False, 17)
    assert "metrics.jsonl has 0.5" in found["difference"]


def test_steps_after_the_last_checkpoint_are_compared_with_the_log(lockstep, tmp_path):
    env = fault("write", path="*/metrics.jsonl", nth=18, signal=9)
    lockstep.train(tmp_path, **tiny(stop_at_step=1, log_every=1))
    lockstep("train", out=tmp_path, env=env, expect=-9, **tiny(checkpoint_every=0))
    assert lockstep.json("replay", tmp_path, steps="1:15")["compared_steps"] == 14
    assert "no record of step 20" in lockstep.refusal("replay", tmp_path, steps="1:20")


def test_logged_steps_of_a_recipe_that_was_never_saved_are_refused(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(stop_at_step=10))
    env = fault("write", path="*/metrics.jsonl", nth=8, signal=9)
    lockstep("train", out=tmp_path, env=env, expect=-9, accept_changes=True, **tiny(lr=0.3))
    assert "end --steps at 10" in lockstep.refusal("replay", tmp_path, steps="10:13")


def test_each_side_of_an_accepted_change_replays_with_its_own_recipe(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(steps=8, checkpoint_every=4, keep=0))
    lockstep.train(tmp_path, steps=12, device="cpu")
    lockstep.train(tmp_path, steps=20, lr=0.002, accept_changes=True, device="cpu")
    for steps in ("0:12", "4:10", "12:20"):
        lockstep("replay", tmp_path, steps=steps)
    assert "changed after step 12" in lockstep.refusal("replay", tmp_path, steps="8:20")


def test_other_data_is_refused_and_moved_data_can_be_named(lockstep, tmp_path):
    data = write_samples(tmp_path / "train.h5")
    lockstep.train(tmp_path / "run", **tiny(data=data, checkpoint_every=10))
    moved = data.rename(tmp_path / "moved.h5")
    assert "--data names its new place" in lockstep.refusal("replay", tmp_path / "run")
    write_samples(data, seed=1)
    for steps in ("0:5", "10:20"):
        assert "not what the run was trained" in lockstep.refusal(
            "replay", tmp_path / "run", steps=steps
        )
        lockstep("replay", tmp_path / "run", steps=steps, data=moved)


def test_a_captured_model_replays_from_its_first_weights(lockstep, tmp_path):
    model = ROOT / "tests/fixtures/unet3d.lockstep"
    lockstep.train(tmp_path, model=model, data="synthetic", steps=2, batch=2, optimizer="adam")
    assert lockstep.json("replay", tmp_path, recompute="on")["compared_checkpoints"] == 1


def test_a_damaged_checkpoint_is_left_out_with_a_warning(lockstep, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    checkpoints(copy)[1].write_bytes(b"")
    job = lockstep("replay", copy, steps="15:20")
    assert "step-00000015.h5 is truncated" in job.stderr
    assert "steps 11 to 20 agree" in job.stdout


@pytest.mark.parametrize("steps", ["12", "15:15", "18:12", "a:b", "-1:4", "10:99"])
def test_a_bad_stretch_is_refused(lockstep, run, steps):
    assert "step" in lockstep.refusal("replay", run, steps=steps, np=2)
