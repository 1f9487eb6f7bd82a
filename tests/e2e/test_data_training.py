"""What the data's format, options and augmentation do to a whole run."""

import csv
import signal
import time

import data_files as files
import numpy as np
import pytest
from PIL import Image
from runner import finish

CNN = {"model": "cnn", "batch": 8, "grain": 2, "steps": 4, "mean": 0.5, "std": 0.25}
MLP = {"model": "mlp", "hidden": 8, "batch": 4, "steps": 6}


def test_every_lossless_format_trains_to_the_same_weights(lockstep, tmp_path):
    x, y = files.samples((3, 32, 32))
    last = x.transpose(0, 2, 3, 1)
    packed = tmp_path / "packed.h5"
    sets = [
        files.hdf5(tmp_path / "plain.h5", x=x, y=y),
        files.hdf5(tmp_path / "lzf.h5", {"compression": "lzf"}, images=last, labels=y),
        files.hdf5(tmp_path / "floats.h5", {"compression": "gzip"}, x=x / 255, y=np.eye(3)[y]),
        files.matlab(tmp_path / "a.mat", X=x.transpose(2, 3, 1, 0), Y=y.astype(float)),
        files.npz(tmp_path / "stored.npz", x=x, y=y),
        files.npz(tmp_path / "deflated.npz", np.savez_compressed, x=last, y=y),
        files.npy(tmp_path, np.asfortranarray(x), y),
        files.idx(tmp_path, x, y, ".gz"),
        files.cifar(tmp_path / "data_batch_1.bin", x, y),
        files.csv(tmp_path / "a.csv", x, y),
        files.csv(tmp_path / "a.tsv.gz", x, y, "\t"),
        files.png_folder(tmp_path / "pictures", x, y),
        packed,
    ]
    lockstep("pack", data=tmp_path / "pictures", out=packed)
    recipe = {**CNN, "sample_shape": "3x32x32", "augment": "flip,pad-crop"}
    hashes = {
        data.name: lockstep.train(tmp_path / f"run-{data.name}", data=data, **recipe)
        for data in sets
    }
    assert len(set(hashes.values())) == 1, hashes


def test_a_run_resumes_on_another_format_but_not_on_other_samples(lockstep, tmp_path):
    x, y = files.samples((1, 8, 8))
    expected = lockstep.train(tmp_path / "whole", data=files.idx(tmp_path, x[:, 0], y), **CNN)
    run = tmp_path / "run"
    lockstep.train(run, data=files.png_folder(tmp_path / "grey", x, y), stop_at_step=2, **CNN)
    other = files.npz(tmp_path / "other.npz", x=x ^ 1, y=y)
    assert "data" in lockstep.refusal("train", out=run, data=other, **CNN)
    assert lockstep.train(run, data=files.npz(tmp_path / "a.npz", x=x, y=y), **CNN) == expected


@pytest.mark.parametrize("augment", ["flip,pad-crop:2", "resized-crop,flip"])
def test_augmentation_keeps_the_promise(lockstep, tmp_path, augment):
    x, y = files.samples((3, 12, 10), count=21)
    data = files.hdf5(tmp_path / "a.h5", x=x, y=y)
    recipe = {**CNN, "data": data, "val_data": data, "crop_size": 8}
    expected = lockstep.train(tmp_path / "one", augment=augment, **recipe)
    lockstep.train(tmp_path / "many", np=3, augment=augment, stop_at_step=2, **recipe)
    assert lockstep.train(tmp_path / "many", micro_batch=2, augment=augment, **recipe) == expected
    assert lockstep.train(tmp_path / "plain", **recipe) != expected


def test_tables_as_people_save_them_train_to_the_same_weights(lockstep, tmp_path):
    clean = "width,height,label\n1.5,2,cat\n-0.25,4,dog\n3,1e-2,cat\n7,8,dog\n"
    european = clean.replace(",", ";").replace(".", ",")
    tables = {
        "clean": clean.encode(),
        "no-header": clean.split("\n", 1)[1].encode(),
        "windows": clean.replace("\n", "\r\n").encode("utf-8-sig"),
        "european": ("Pets 2024;;\n;;\n" + european.replace("\n", "\n\n") + ";;\n").encode(),
        "unicode-text": clean.replace(",", "\t").encode("utf-16"),
    }
    hashes = set()
    for name, content in tables.items():
        data = tmp_path / f"{name}.csv"
        data.write_bytes(content)
        column = "last" if name == "no-header" else None
        options = {"label_column": column, "encoding": "utf-16" if name == "unicode-text" else None}
        hashes.add(lockstep.train(tmp_path / name, data=data, **options, **MLP))
    assert len(hashes) == 1


def test_recipes_as_people_type_them_train_to_the_same_weights(lockstep, tmp_path):
    clean = "data = synthetic\nmodel = mlp\nhidden = 8\nbatch = 4\nsteps = 2\nweight-decay = 0.01\n"
    typed = (
        '# My run\r\n[run]\r\nData="synthetic"\r\n\r\n  Model : MLP ; small\r\nhidden = [8]\r\n'
        "--batch 4\r\nSTEPS\t=\t2  # short\r\nweight_decay = 1e-2"
    )
    recipe = tmp_path / "recipe.ini"
    hashes = set()
    for text, encoding in ((clean, "utf-8"), (typed, "utf-8-sig")):
        recipe.write_bytes(text.encode(encoding))
        hashes.add(lockstep.train(tmp_path / encoding, recipe))
    assert len(hashes) == 1
    recipe.write_text(clean.replace("0.01", "0,01"))
    message = lockstep.refusal("train", recipe, out=tmp_path / "comma")
    assert "line 6" in message and "decimal point" in message


def test_a_later_table_is_matched_by_name_and_class_names_stay_text(lockstep, tmp_path):
    rows = [(-2, 0, "=low"), (2, 0, 'a "high", one'), (0, 2, "007")] * 4
    for name, table in {
        "train.csv": [("a", "b", "class"), *rows],
        "later.csv": [("Class", "B", "A"), *(row[::-1] for row in rows[:3])],
    }.items():
        with open(tmp_path / name, "w", newline="") as file:
            csv.writer(file).writerows(table)
    run, later = tmp_path / "run", tmp_path / "later.csv"
    lockstep.train(run, data=tmp_path / "train.csv", **{**MLP, "steps": 60, "lr": 0.2})
    assert lockstep.json("eval", run, data=later)["accuracy"] == 1
    lockstep("predict", run, data=later, out=tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="") as file:
        assert [row["class"] for row in csv.DictReader(file)] == ["'=low", 'a "high", one', "007"]


def test_loose_photos_are_fitted_to_the_model_for_prediction(lockstep, tmp_path):
    lockstep.train(tmp_path / "run", data=files.png_folder(tmp_path / "a", *files.samples()), **CNN)
    (tmp_path / "new").mkdir()
    Image.new("L", (50, 40)).save(tmp_path / "new" / "a.jpg")
    Image.new("RGB", (9, 30)).save(tmp_path / "new" / "b.png")
    lockstep("predict", tmp_path / "run", data=tmp_path / "new", out=tmp_path / "out.csv")
    first, second = (row.split(",") for row in (tmp_path / "out.csv").read_text().splitlines()[1:])
    assert first[1].startswith('"class ') and first[1:-1] == second[1:-1]  # both are black
    assert first[-1].endswith('new/a.jpg"') and second[-1].endswith('new/b.png"')


def test_regression_learns_from_any_format(lockstep, tmp_path):
    x = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    y = x @ np.float32([1, -2, 0.5])
    table = tmp_path / "a.csv"
    np.savetxt(table, np.column_stack([x, y]), "%.9g", ",", header="a,b,c,target")
    lockstep("pack", data=table, loss="mse", out=tmp_path / "a.h5")
    recipe = {**MLP, "loss": "mse", "batch": 16, "steps": 150, "lr": 0.03}
    sets = [table, tmp_path / "a.h5", files.npz(tmp_path / "a.npz", x=x, y=y)]
    assert len({lockstep.train(f"{data}.run", data=data, **recipe) for data in sets}) == 1
    assert lockstep.json("eval", f"{table}.run", data=table)["loss"] < 0.02 * y.var()


def test_the_stored_recipe_finds_a_pattern_and_a_pair_from_any_folder(lockstep, tmp_path):
    x, y = files.samples()
    files.npz(tmp_path / "a1.npz", x_train=x, y_train=y, x_test=x[:1])
    files.npy(tmp_path, x, y)
    data = "a?.npz:x_train,X_train.npy+y_train.npy"
    expected = lockstep.train("here", data=data, cwd=tmp_path, **MLP)
    assert lockstep.train(tmp_path / "there", tmp_path / "here" / "recipe.ini") == expected
    assert "overwrite" in lockstep.refusal("pack", data=data, out="a1.npz", cwd=tmp_path)


def test_start_up_says_what_it_found(lockstep, tmp_path):
    x, y = files.samples()
    data = files.hdf5(tmp_path / "a.h5", x=x.transpose(0, 2, 3, 1), y=y)
    output = lockstep("train", data=data, out=tmp_path / "run", **MLP).stdout
    assert "3x8x6 uint8, values 0 to 255 (divided by 255), 3 classes (labels 0 to 2)" in output
    assert "12 samples of" in output
    assert "stored as 12x8x6x3" in output


def test_pack_leaves_no_file_when_interrupted_or_out_of_space(lockstep, tmp_path):
    out = tmp_path / "a.h5"
    process = lockstep.start("pack", data="synthetic", synthetic_samples=3_000_000, out=out)
    while process.poll() is None and not list(tmp_path.iterdir()):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert "stopped by INT" in finish(process, expect=1).stderr
    assert not list(tmp_path.iterdir())

    limited = type(lockstep)("prlimit")
    words = ["--fsize=8000000", lockstep.program, "pack"]
    assert "File too large" in limited(*words, data="synthetic", out=out, expect=1).stderr
    assert not list(tmp_path.iterdir())
