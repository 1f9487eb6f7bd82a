"""Models that lockstep.export() captured, from fixtures, so that no PyTorch is needed."""

import json
import shutil
import zlib

import numpy as np
import pytest
from files import read_hdf5
from layouts import check_one_result
from runner import BUILD, ROOT, Lockstep, checkpoints, metrics

FIXTURES = ROOT / "tests/fixtures/captured"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.lockstep"))
DOUBLE = BUILD / "lockstep-double"
# At a rate of 0 the weights stay, and after one step the velocity is the gradient.
GRADIENT = {"steps": 1, "lr": 0, "momentum": 0.5, "shuffle": False}


def recipe_of(name):
    return {"model": FIXTURES / f"{name}.lockstep", "data": FIXTURES / f"{name}-data.npz"}


def program_for(device):
    if device == "cuda" and not DOUBLE.exists():
        pytest.skip("built without the CUDA headers")
    return Lockstep(DOUBLE, {"CUDA_DOUBLE_GPUS": "0,1,2"}) if device == "cuda" else Lockstep()


def gradient_error(run, name):
    expected = np.load(FIXTURES / f"{name}-expected.npz")
    slots = read_hdf5(checkpoints(run)[-1], "optimizer")
    got = {slot.rpartition(".")[0]: values for slot, values in slots.items()}
    assert {*got, "loss"} == set(expected)
    errors = [np.linalg.norm(values - expected[key]) for key, values in got.items()]
    return np.linalg.norm(errors) / np.linalg.norm([np.linalg.norm(expected[key]) for key in got])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", NAMES)
def test_grains_of_3_3_and_1_give_pytorchs_gradient_of_the_batch(tmp_path, name, device):
    program_for(device).train(tmp_path, batch=7, device=device, **recipe_of(name), **GRADIENT)
    assert gradient_error(tmp_path, name) < 1e-5
    [step] = [line for line in metrics(tmp_path) if line["kind"] == "train"]
    assert step["loss"] == pytest.approx(np.load(FIXTURES / f"{name}-expected.npz")["loss"], 1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_rounds_the_gradient(tmp_path, precision, device):
    recipe = recipe_of("denoiser") | GRADIENT | {"batch": 7, "precision": precision}
    program_for(device).train(tmp_path, device=device, **recipe)
    slots = read_hdf5(checkpoints(tmp_path)[-1], "optimizer")
    assert all(np.any(values) for values in slots.values())
    assert 1e-5 < gradient_error(tmp_path, "denoiser") < 0.03


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["detector", "quantiser"])
def test_counted_targets_and_written_buffers_have_one_result(tmp_path, name, device):
    recipe = recipe_of(name) | {"batch": 5, "grain": 2, "steps": 4, "optimizer": "adamw"}
    recipe |= {"val_data": recipe["data"], "device": device}
    check_one_result(program_for(device), tmp_path, recipe)


def test_shuffled_fields_keep_their_rows_together(lockstep, tmp_path):
    options = recipe_of("detector") | GRADIENT | {"batch": 7}
    losses = []
    for shuffle in (False, True):
        lockstep.train(tmp_path / f"{shuffle}", **options | {"shuffle": shuffle})
        losses.append(metrics(tmp_path / f"{shuffle}")[0]["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


def test_a_run_outlives_its_file_and_refuses_another(lockstep, tmp_path):
    model = shutil.copy(FIXTURES / "quantiser.lockstep", tmp_path / "net.lockstep")
    recipe = recipe_of("quantiser") | {"model": model, "batch": 5, "steps": 4}
    expected = lockstep.train(tmp_path / "whole", **recipe)
    lockstep.train(tmp_path / "run", stop_at_step=2, **recipe)
    with_description(model, lambda description: description.update(torch="another"))
    assert "others, in" in lockstep.refusal("train", out=tmp_path / "run", **recipe)
    model.unlink()
    assert lockstep.train(tmp_path / "run", **recipe) == expected


def test_freezing_takes_the_modules_names(lockstep, tmp_path):
    lockstep.train(tmp_path, batch=7, freeze="encode.*", **recipe_of("quantiser"), **GRADIENT)
    slots = read_hdf5(checkpoints(tmp_path)[-1], "optimizer")
    assert {slot.split(".")[0] for slot in slots} == {"decode"}


def test_a_larger_grain_is_refused_with_the_export_call(lockstep, tmp_path):
    message = lockstep.refusal("train", out=tmp_path, batch=7, grain=4, **recipe_of("quantiser"))
    assert "lockstep.export(model, batch, path, grain=4)" in message


def with_description(path, change):
    """Rewrites the file's description, with a valid checksum."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    description = json.loads(header["__metadata__"]["lockstep"])
    change(description)
    text = json.dumps(description)
    header["__metadata__"] = {"lockstep": text, "lockstep_crc32": str(zlib.crc32(text.encode()))}
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + content[end:])


def enlarge(description):
    for graph in description["graphs"]:
        graph["nodes"][0]["out"][0]["shape"] = [2**30, 2**30]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda description: description.update(format=2), "use a later one"),
        (lambda description: description.pop("tensors"), "is damaged"),
        (lambda description: description["tensors"][0].update(shape=[2**20]), "two shapes"),
        (lambda description: description["graphs"][0]["nodes"][0].update(op="new.op"), "new.op"),
        (enlarge, "past the limit"),
    ],
)
def test_a_description_that_cannot_be_run_is_refused(lockstep, tmp_path, change, cause):
    model = shutil.copy(FIXTURES / "quantiser.lockstep", tmp_path / "net.lockstep")
    with_description(model, change)
    recipe = recipe_of("quantiser") | {"model": model, "batch": 7}
    assert cause in lockstep.refusal("train", out=tmp_path / "run", **recipe)


@pytest.mark.parametrize("place", [0.001, 0.3, 0.7, 0.9999])
def test_a_flipped_bit_or_a_cut_is_refused(lockstep, tmp_path, place):
    content = bytearray((FIXTURES / "quantiser.lockstep").read_bytes())
    at = int(place * len(content))
    recipe = recipe_of("quantiser") | {"model": tmp_path / "net.lockstep", "batch": 7}
    for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
        recipe["model"].write_bytes(damaged)
        assert "net.lockstep" in lockstep.refusal("train", out=tmp_path / "run", **recipe)
    assert not (tmp_path / "run").exists()
