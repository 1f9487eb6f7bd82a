"""The data and the commands of a captured model, seen through models that echo their fields."""

import itertools
import json

import data_files
import h5py
import numpy as np
import pytest
from captured_files import echo_model
from data_files import npz
from files import read_hdf5, read_safetensors, write_hdf5
from runner import BUILD, Lockstep, checkpoints, metrics

DOUBLE = BUILD / "lockstep-double"
COUNT = 10
RANDOM = np.random.default_rng(0)
INPUTS = {
    "image": RANDOM.normal(size=(COUNT, 8, 2, 3)).astype(np.float32),
    "bytes": RANDOM.integers(0, 256, (COUNT, 5), dtype=np.uint8),
    "keep": RANDOM.random((COUNT, 3)) < 0.5,
    "time": RANDOM.random(COUNT),
    "half": RANDOM.random((COUNT, 2)).astype(np.float16),
    "small": RANDOM.integers(-128, 128, (COUNT, 2), dtype=np.int8),
}
TARGETS = {"label": RANDOM.integers(-100, 100, COUNT)}
FIELDS = INPUTS | TARGETS


def side_by_side(fields):
    return np.column_stack([a.reshape(len(a), -1).astype(np.float32) for a in fields.values()])


def rows(fields, part):
    return {name: array[part] for name, array in fields.items()}


class Echo:
    """An echo model, and the commands that show what it was given."""

    def __init__(self, lockstep, folder, inputs, targets=None, **options):
        self.lockstep = lockstep
        self.folder = folder
        self.model = echo_model(folder / "net.lockstep", inputs, targets, **options)
        self.runs = (folder / f"run{number}" for number in itertools.count())

    def options(self, data, **options):
        return {
            "model": self.model,
            "data": data,
            "optimizer": "sgd",
            "lr": 1,
            "batch": 6,
        } | options

    def train(self, data, out=None, **options):
        self.run = out or next(self.runs)
        return self.lockstep.train(self.run, **self.options(data, **options))

    def refusal(self, data, out=None, **options):
        out = out or self.folder / "refused"
        return self.lockstep.refusal("train", out=out, **self.options(data, **options))

    def first_batch(self, data, batch=1, **options):
        """The mean of all fields over the first batch of training."""
        self.train(data, batch=batch, steps=1, shuffle=False, **options)
        return -read_hdf5(checkpoints(self.run)[-1], "model/w")

    def predict(self, data, **options):
        out = self.folder / "prediction.h5"
        self.lockstep("predict", self.run, data=data, out=out, overwrite=True, **options)
        return read_hdf5(out, "output")

    def means(self, data, **options):
        return self.lockstep.json("eval", self.run, data=data, **options)


@pytest.fixture
def echo(lockstep, tmp_path):
    return lambda *fields, **options: Echo(lockstep, tmp_path, *fields, **options)


# ---- Binding by name


def test_fields_reach_the_model_as_they_are_stored(echo, tmp_path):
    model = echo(INPUTS, TARGETS)
    data = write_hdf5(tmp_path / "a.h5", **FIELDS, sample_weight=np.ones(COUNT))
    assert model.first_batch(data) == pytest.approx(side_by_side(FIELDS)[0], abs=1e-5)
    assert np.array_equal(model.predict(npz(tmp_path / "b.npz", **INPUTS)), side_by_side(INPUTS))
    report = model.means(data)
    assert report["samples"] == COUNT
    for name, array in FIELDS.items():
        assert report[name] == pytest.approx(array.astype(float).mean(), abs=1e-4)
    lines = model.lockstep("plan", **model.options(data)).stdout
    assert "10 samples of image (8x2x3 float32" in lines and "unused: 'sample_weight'" in lines
    assert "input small, target label" in lines


def test_int64_is_exact(echo, tmp_path):
    large = 2**53  # in float64, large + 1 would equal it
    ids = {"id": np.array([large, large - 1, large + 1, large])}
    model = echo({"x": np.ones((4, 1), np.float32)}, ids, matches={"id": large})
    model.train("synthetic", steps=1)
    data = npz(tmp_path / "a.npz", x=np.ones((4, 1), np.float32), **ids)
    assert model.means(data)["id_matches"] == 0.5


def test_any_format_sharding_and_layout_give_one_result(echo, tmp_path):
    model = echo(INPUTS, TARGETS)
    expected = model.train(write_hdf5(tmp_path / "a.h5", **FIELDS), epochs=2)
    other_types = FIELDS | {
        "image": np.asfortranarray(FIELDS["image"].astype(">f8")),
        "label": FIELDS["label"].astype(np.int16)[:, None],
        "keep": FIELDS["keep"].astype(np.int64),
    }
    npz(tmp_path / "part2", np.savez_compressed, **rows(other_types, slice(3)))
    npz(tmp_path / "part10", **rows(FIELDS, slice(3, None)))
    assert model.train(tmp_path / "part*.npz", epochs=2, np=2) == expected
    grouped = {f"train/{name}": array for name, array in FIELDS.items()}
    data_files.hdf5(tmp_path / "groups.h5", {"compression": "gzip"}, **grouped)
    assert model.train(f"{tmp_path}/groups.h5:train", epochs=2) == expected
    assert model.train(tmp_path / "a.h5", epochs=2, shuffle=False) != expected


def test_gaps_in_floats_are_nan(echo, tmp_path):
    values = np.array([[1, np.nan], [-9, 4]], np.float32)
    model = echo({"depth": values, "packed": values})
    model.train("synthetic", steps=1)
    data = write_hdf5(tmp_path / "a.h5", depth=values, packed=np.array([[2, 4], [6, 7]], np.int16))
    with h5py.File(data, "r+") as file:
        file["depth"].attrs["_FillValue"] = np.float32(-9)
        file["packed"].attrs.update({"scale_factor": 0.5, "missing_value": np.int16(7)})
    expected = [[1, np.nan, 1, 2], [np.nan, 4, 3, np.nan]]
    assert np.array_equal(model.predict(data), expected, equal_nan=True)


def test_a_nan_that_reaches_the_loss_is_traced_to_its_file_and_row(echo, lockstep, tmp_path):
    time = INPUTS["time"].copy()
    time[7] = np.nan
    npz(tmp_path / "a.npz", **rows(FIELDS, slice(3)))
    npz(tmp_path / "b.npz", **rows(FIELDS | {"time": time}, slice(3, None)))
    options = echo(INPUTS, TARGETS).options(tmp_path / "?.npz", batch=COUNT)
    report = lockstep("train", out=tmp_path / "run", expect=None, **options).stderr
    assert "It is in the data" in report and "b.npz, row 4." in report, report


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"time": None, "t": INPUTS["time"]}, {}, ["takes 'time'", "'t'", "lockstep.pack()"]),
        ({"label": np.arange(9)}, {}, ["label has 9 rows", "image has 10"]),
        ({"image": INPUTS["image"].transpose(0, 3, 1, 2)}, {}, ["3x8x2", "lockstep.export("]),
        ({"bytes": np.ones((COUNT, 7), np.uint8)}, {}, ["shape 7", "length={'bytes': 5}"]),
        ({"time": np.ones(COUNT, np.uint8)}, {}, ["uint8", "float64 for 'time'", "--divide-by"]),
        ({"label": np.ones(COUNT)}, {}, ["holds float64", "int64 for 'label'"]),
        ({"small": np.arange(20).reshape(10, 2) * 20}, {}, ["row 3 holds 140", "int8"]),
        ({"keep": np.full((COUNT, 3), 2)}, {}, ["row 0 holds 2", "bool"]),
        ({"label": np.full(COUNT, 2**63, np.uint64)}, {}, ["holds 9223372036854775808"]),
        ({}, {"divide_by": 255}, ["--divide-by is for an input that is stored as integers"]),
        (
            {"time": np.ones(COUNT, np.uint8), "half": np.ones((COUNT, 2), np.uint8)},
            {"divide_by": 255},
            ["any of 'time', 'half'"],
        ),
        ({}, {"label_offset": 1}, ["--label-offset has no meaning"]),
        ({}, {"data_layout": "nhwc"}, ["--data-layout has no meaning"]),
        ({}, {"void_label": 255}, ["--void-label is only"]),
        ({}, {"fixed_targets": True}, ["--fixed-targets has no meaning"]),
        ({}, {"augment": "flip"}, ["need --augment-fields", "'image', 'bytes'"]),
        ({}, {"augment_fields": "image"}, ["--augment-fields needs --augment"]),
        ({}, {"augment": "flip", "augment_fields": "photo"}, ["has 'photo'", "'image'"]),
        ({}, {"augment": "flip", "augment_fields": "image"}, ["channels first", "8x2x3"]),
        ({}, {"mean": 1, "augment_fields": "bytes"}, ["need floats", "uint8 for 'bytes'"]),
    ],
)
def test_refusals(echo, tmp_path, change, options, words):
    arrays = {name: array for name, array in (FIELDS | change).items() if array is not None}
    message = echo(INPUTS, TARGETS).refusal(npz(tmp_path / "a.npz", **arrays), **options)
    assert all(word in message for word in words), message


def test_other_formats_and_models_are_refused(echo, lockstep, tmp_path):
    table = data_files.csv(tmp_path / "a.csv", *data_files.samples())
    model = echo(INPUTS, TARGETS)
    assert "lockstep.pack(dataset, path)" in model.refusal(table)
    assert "example batch sets the shapes" in model.refusal("synthetic", synthetic_shape="5x5")
    options = {"model": "mlp", "data": "synthetic", "augment": "flip", "augment_fields": "x"}
    assert "lockstep.export()" in lockstep.refusal("plan", **options)


def test_integers_are_divided_as_stated(echo, tmp_path):
    stored = {"photo": INPUTS["bytes"], "depth": np.arange(COUNT, dtype=np.uint16) * 1000}
    divided = {
        "photo": stored["photo"].astype(np.float32) / np.float32(255),
        "depth": np.arange(COUNT, dtype=np.float32),
    }
    model = echo({"photo": divided["photo"]}, {"depth": divided["depth"]})
    options = {"divide_by": 255, "divide_targets_by": 1000}
    expected = model.train(npz(tmp_path / "floats.npz", **divided), epochs=2)
    model.train(npz(tmp_path / "a.npz", **stored), epochs=1, **options)
    assert np.array_equal(model.predict(tmp_path / "a.npz"), divided["photo"])
    undivided = npz(tmp_path / "b.npz", **divided | {"photo": stored["photo"].astype(np.float32)})
    wider = npz(tmp_path / "c.npz", **stored | {"photo": stored["photo"].astype(np.uint16) * 257})
    for data in (undivided, wider):
        assert "divided by 255" in model.lockstep.refusal("eval", model.run, data=data)
    assert model.train(tmp_path / "floats.npz", model.run, epochs=2, **options) == expected


# ---- Runs


def test_a_resume_sees_every_field(echo, tmp_path):
    model = echo(INPUTS, TARGETS)
    data = npz(tmp_path / "a.npz", **FIELDS)
    expected = model.train(data, epochs=3)
    model.train(data, epochs=1)
    for name, array in FIELDS.items():
        changed = array.copy()
        changed.flat[-1] = array.flat[-1] == 0
        other = npz(tmp_path / "b.npz", **FIELDS | {name: changed})
        assert "--accept-changes" in model.refusal(other, model.run, epochs=3)
    assert model.train(write_hdf5(tmp_path / "copy.h5", **FIELDS), model.run, epochs=3) == expected


def test_a_large_set_is_compared_beyond_its_fingerprint(echo, tmp_path):
    count = 2**16 + 2**10
    fields = {"x": np.ones(count, np.float32), "mask": np.zeros((count, 2**10), np.uint8)}
    model = echo({"x": fields["x"]}, {"mask": fields["mask"]})
    model.train(write_hdf5(tmp_path / "a.h5", **fields), steps=1)
    copy = npz(tmp_path / "copy.npz", **fields)
    fields["mask"][2**10 + 5] = 1  # between the first two runs of rows that are hashed
    changed = npz(tmp_path / "changed.npz", **fields)
    assert "--accept-changes" in model.refusal(changed, model.run, steps=2)
    model.train(copy, model.run, steps=2)


def test_validation_inspect_export_init_from_and_diff(echo, lockstep, tmp_path):
    model = echo(INPUTS, TARGETS)
    data = npz(tmp_path / "a.npz", **FIELDS)
    model.train(data, val_data=npz(tmp_path / "val.npz", **rows(FIELDS, slice(3))))
    first = model.run
    assert metrics(first, "val")[-1]["label"] == pytest.approx(TARGETS["label"][:3].mean())
    schema = lockstep.json("inspect", first)["schema"]
    assert [(field["name"], field["role"], field["dtype"]) for field in schema[-2:]] == [
        ("small", "input", "int32"),
        ("label", "target", "int64"),
    ]
    assert "time: scalar float32, stored as float64" in lockstep("inspect", first).stdout
    lockstep("export", first, out=tmp_path / "w.safetensors")
    weights = read_safetensors(tmp_path / "w.safetensors")["w"]
    for source in (first, tmp_path / "w.safetensors"):
        found = model.first_batch(data, init_from=source)
        assert found == pytest.approx(side_by_side(FIELDS)[0] - weights, abs=1e-4)
    assert "model/w" in json.dumps(lockstep.json("diff", first, model.run, expect=1)["tensors"])


@pytest.mark.parametrize(("shape", "columns"), [((), 1), ((6,), 6), ((2, 1, 3), 6)])
def test_predictions_have_any_shape(echo, lockstep, tmp_path, shape, columns):
    values = RANDOM.random((COUNT, *shape), np.float32)
    model = echo({"values": values}, TARGETS, output_shape=shape)
    model.train("synthetic", steps=1)
    data = npz(tmp_path / "a.npz", values=values)
    assert np.array_equal(model.predict(data), values)
    lockstep("predict", model.run, data=data, out=tmp_path / "out.csv")
    table = np.loadtxt(tmp_path / "out.csv", np.float32, delimiter=",", skiprows=1)
    assert np.array_equal(table[:, 1:], values.reshape(COUNT, columns))


def test_a_model_without_a_prediction_says_so_before_it_asks_for_labels(echo, lockstep, tmp_path):
    model = echo(INPUTS, TARGETS, predicts=False)
    model.train("synthetic", steps=1)
    data = npz(tmp_path / "a.npz", **INPUTS)
    message = lockstep.refusal("predict", model.run, data=data, out=tmp_path / "out.h5")
    assert "nothing to predict" in message


@pytest.mark.parametrize("data", ["synthetic", "synthetic-bytes"])
def test_synthetic_data(echo, lockstep, data):
    model = echo(INPUTS, TARGETS)
    model.train(data, steps=1)
    image, integers, time = np.split(model.predict(data)[:, :57], [48, 56], axis=1)
    assert 0 <= image.min() < 0.01 and 0.99 < image.max() <= 1 and 0 < time.min() < time.max() < 1
    assert set(integers.flat) == {0, 1}
    assert lockstep.json("bench", model=model.model, data=data, steps=2)["steps"] == 2
    assert lockstep.json("selftest", model=model.model, data=data)["passed"]
    assert "efficiency" in lockstep("plan", model=model.model, data=data, throughput=100).stdout


# ---- Augmentation

PIXELS = np.arange(1, 2 * 6 * 8 + 1, dtype=np.float32).reshape(1, 2, 6, 8)
MASK = PIXELS[:, 0].astype(np.int64)


def test_masks_follow_their_image(echo, tmp_path):
    inputs = {"other": PIXELS, "image": PIXELS}
    targets = {"mask": MASK, "valid": MASK > 0, "fine": MASK.repeat(2, 1).repeat(2, 2) * 1.0}
    model = echo(inputs, targets)
    data = npz(tmp_path / "a.npz", **inputs, **targets)
    options = {"augment": "flip,pad-crop:2", "augment_fields": "image,mask,valid,fine"}
    assert "--void-label" in model.refusal(data, **options)
    options |= {"void_label": -100, "mean": "1,3", "std": 2}
    masks = set()
    for seed in range(4):
        found = model.first_batch(data, seed=seed, **options)
        other, image, mask, valid, fine = np.split(found, [96, 192, 240, 288])
        first_channel = image[:48] * 2 + 1
        assert np.array_equal(other, PIXELS.ravel())
        assert np.array_equal(mask, np.where(first_channel == 0, -100, first_channel))
        assert np.array_equal(valid, first_channel != 0)
        assert np.array_equal(image[48:] * 2 + 3, valid * (first_channel + 48))
        assert np.array_equal(fine.reshape(12, 16)[::2, 1::2].ravel(), first_channel)
        masks.add(mask.tobytes())
    assert len(masks) > 1 and any(-100 in np.frombuffer(mask, np.float32) for mask in masks)
    normalized = (PIXELS - np.array([1, 3]).reshape(2, 1, 1)) / 2
    assert np.array_equal(model.predict(data), side_by_side(inputs | {"image": normalized}))


def test_crops_have_the_shape_of_the_example(echo, tmp_path):
    image = PIXELS.astype(np.uint8)
    model = echo({"image": image[..., :4, :4]}, {"mask": MASK[:, :4, :4]})
    data = npz(tmp_path / "a.npz", image=image, mask=MASK)
    options = {"augment": "resized-crop", "augment_fields": "image,mask", "crop_size": 4}
    found = model.first_batch(data, **options)
    assert set(found[32:]) <= set(MASK.flat) and np.abs(found[:16] - found[32:]).max() <= 5
    assert np.array_equal(model.predict(data), image[..., 1:5, 2:6].reshape(1, -1))
    model.train("synthetic", steps=1, **options)
    assert "shape 2x3x3" in model.refusal(data, **options | {"crop_size": 3})
    assert "shape 6x8" in model.refusal(data, **options | {"augment_fields": "image"})
    assert "put 'image' first" in model.refusal(data, **options | {"augment_fields": "mask,image"})


# ---- Models of x and y

X, Y = data_files.samples()
SCALED = X.astype(np.float32) / np.float32(255)


def test_a_classifier_takes_the_data_of_the_built_in_models(echo, lockstep, tmp_path):
    model = echo({"x": SCALED}, {"y": Y})
    options = {"augment": "flip,pad-crop:1", "mean": "0.5,0.4,0.3", "std": 0.25}
    expected = model.train(npz(tmp_path / "named.npz", x=SCALED, y=Y), **options)
    pair = data_files.npy(tmp_path, X.transpose(0, 2, 3, 1), Y)
    lockstep("pack", data=pair, out=tmp_path / "packed.h5")
    sources = [
        pair,
        tmp_path / "packed.h5",
        data_files.idx(tmp_path, X, Y, ".gz"),
        data_files.png_folder(tmp_path / "photos", X, Y),
        npz(tmp_path / "keras.npz", images=X, labels=Y.astype(np.uint8)),
        f"{npz(tmp_path / 'bytes.npz', x=X, y=Y)}:x",
    ]
    for data in sources:
        assert model.train(data, **options) == expected, data
    table = data_files.csv(tmp_path / "a.csv", X, Y)
    assert model.train(table, sample_shape="3x8x6", **options) == expected
    assert model.train(tmp_path / "bytes.npz", divide_by=255, **options) == expected


@pytest.mark.skipif(not DOUBLE.exists(), reason="built without the CUDA headers")
def test_a_gpu_gets_the_same_samples_as_bytes(tmp_path):
    model = Echo(Lockstep(DOUBLE, {"CUDA_DOUBLE_GPUS": "0"}), tmp_path, {"x": SCALED}, {"y": Y})
    options = {"augment": "flip,pad-crop:1", "mean": "0.5,0.4,0.3", "device": "cuda", "batch": 4}
    expected = model.first_batch(npz(tmp_path / "floats.npz", x=SCALED, y=Y), **options)
    data = npz(tmp_path / "bytes.npz", x=X, y=Y)
    assert np.array_equal(model.first_batch(data, divide_by=255, **options), expected)
    assert np.array_equal(model.first_batch(f"{data}:x", **options), expected)


def test_a_run_keeps_its_way_of_reading(echo, lockstep, tmp_path):
    model = echo({"x": SCALED}, {"y": Y})
    named = npz(tmp_path / "named.npz", x=X, y=Y)
    unnamed = npz(tmp_path / "unnamed.npz", images=X, labels=Y)
    assert "FILE:x" in model.refusal(named)
    assert "store all files of a set alike" in model.refusal(f"{unnamed},{named}")

    expected = model.train(unnamed, epochs=2)
    model.train(unnamed, val_data=named)
    assert np.array_equal(model.predict(named), SCALED.reshape(len(X), -1))
    assert model.train(named, model.run, epochs=2) == expected

    model.train(named, divide_by=1)
    assert "holds only 'images', 'labels'" in lockstep.refusal("eval", model.run, data=unnamed)
    model.train(unnamed, init_from=model.run, divide_by=1)


def test_labels_of_a_classifier(echo, lockstep, tmp_path):
    x = np.eye(3, dtype=np.float32)[[2, 0, 1, 1]]
    model = echo({"x": x}, {"y": np.zeros(4, np.int64)})
    table = tmp_path / "a.csv"
    table.write_text("a,b,c,label\n0,0,1,yew\n1,0,0,ash\n0,1,0,oak\n0,1,0,oak\n")
    assert list(model.first_batch(table)) == [0, 0, 1, 2]
    lockstep("predict", model.run, data=table, out=tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert [line.split(",")[1] for line in lines] == ["class", '"yew"', '"ash"', '"oak"', '"oak"']

    pair = data_files.npy(tmp_path, x, np.array([-100, 1, 2, 2]))
    assert model.first_batch(pair, batch=2, label_offset=1, void_label=-100)[-1] == -50
    table.write_text("a,b,c,label\n0,0,1,yew\n1,0,0,ash\n0,1,0,oak\n")
    assert "has 3 classes" in lockstep.refusal("eval", model.run, data=table)


def test_bytes_and_masks_of_the_built_in_formats(echo, tmp_path):
    mask = X[:, 0] % 3
    model = echo({"x": X}, {"y": mask.astype(np.int64)})
    found = model.first_batch(data_files.npy(tmp_path, X, mask))
    assert np.array_equal(found, side_by_side({"x": X, "y": mask})[0])


def test_a_model_of_x_alone(echo, tmp_path):
    found = echo({"x": SCALED}).first_batch(data_files.idx(tmp_path, X, Y))
    assert found == pytest.approx(SCALED[0].ravel(), abs=1e-6)
