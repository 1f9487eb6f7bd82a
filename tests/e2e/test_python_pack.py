"""lockstep.pack() and lockstep.train(), which need no PyTorch."""

import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from collections import namedtuple

import h5py
import numpy as np
import pandas as pd
import pytest
from lockstep import TrainError, pack, train
from lockstep.packing import writing
from PIL import Image
from runner import BUILD, ROOT, Lockstep, checkpoints, finish

BIG = 2**62 + 1
ARRAYS = {
    "id": np.array([BIG, -BIG, 3]),
    "flag": np.array([[True, False]] * 3),
    "pixels": np.arange(12, dtype="u1").reshape(3, 2, 2),
    "exact": np.array([0.1, np.nan, 1e300]),
    "half": np.ones((3, 2), "f2", order="F"),
    "wave": np.array([1j, 2, 3], "c8"),
}
TINY = {"hidden": [4, 3], "batch": 8, "grain": 4, "synthetic_shape": "1x4x4", "threads": 1}


@pytest.fixture(autouse=True)
def as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = {"LOCKSTEP": str(BUILD / "lockstep"), "PYTHONPATH": str(ROOT / "src/python")}
    own["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
    env = Lockstep(env=own).env
    for name in os.environ.keys() - env.keys():
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)


def packed(dataset, **options):
    rows = pack(dataset, "out.h5", **options)
    with h5py.File("out.h5") as file:
        assert all(x.chunks is None and len(x) == rows for x in file.values())
        return {name: x[()] for name, x in file.items()}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        assert got[name].dtype == np.asarray(values).dtype, name
        np.testing.assert_array_equal(got[name], values)


def rows(columns):
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


@pytest.mark.parametrize("block_bytes", [1, 8 << 20])
@pytest.mark.parametrize("form", [dict, rows])
def test_types_and_values_are_kept(form, block_bytes, monkeypatch):
    monkeypatch.setattr(writing, "BLOCK_BYTES", block_bytes)
    assert_same(packed(form(ARRAYS)), ARRAYS)


def test_equal_data_gives_an_equal_file(tmp_path):
    pack(ARRAYS, "a.h5")
    pack(ARRAYS, "b.h5")
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()


def test_python_numbers_get_pytorchs_types():
    columns = {"a": [True, False], "b": [BIG, 1], "c": [1, 0.1], "d": [0.1, 0.2]}
    expected = columns | {"c": np.array([1, 0.1], "f4")}
    assert_same(packed(columns, dtypes={"d": "float64"}), expected)


def test_a_dataframe_keeps_each_columns_type():
    frame = pd.DataFrame(
        {
            "id": [BIG, 1],
            "nullable": pd.array([BIG, 2], "Int64"),
            "kind": pd.Categorical([7, 5]),
            "x": [0.1, 0.2],
            "tokens": [[1, 2], [3]],
            "vector": [np.ones(2, "f4"), np.zeros(2, "f4")],
            "name": ["ab", "c"],
        },
        index=[9, 4],
    )
    expected = {"id": [BIG, 1], "nullable": [BIG, 2], "kind": [7, 5], "x": [0.1, 0.2]}
    expected |= {"tokens": [[1, 2], [3, 0]], "vector": np.array([[1, 1], [0, 0]], "f4")}
    assert_same(packed(frame, drop=["name"]), expected)
    got = packed(frame, transform=lambda row: {"id": row["id"], "n": len(row["name"])})
    assert_same(got, {"id": [BIG, 1], "n": [2, 1]})


def test_tuples_and_images():
    pixels = np.arange(18, dtype="u1").reshape(2, 3, 3)

    class Endless:
        def __len__(self):
            return 2

        def __getitem__(self, row):
            return Image.fromarray(pixels), row

    images = np.stack([pixels.transpose(2, 0, 1)] * 2)
    assert_same(packed(Endless()), {"x": images, "y": [0, 1]})
    assert_same(packed(Endless(), names=["image", "label"]), {"image": images, "label": [0, 1]})
    assert_same(packed((images, np.arange(2))), {"x": images, "y": [0, 1]})
    assert_same(packed([namedtuple("Pair", "a b")(1, 2)]), {"a": [1], "b": [2]})
    assert packed([Image.new("1", (2, 1), 1)])["x"].view("u1").tolist() == [[[[1, 1]]]]


def test_a_stream_takes_bounded_memory_and_may_reuse_its_buffer(monkeypatch):
    def stream():
        buffer = np.empty(10_000)
        for row in range(200):
            buffer[:] = row
            yield {"x": buffer}

    monkeypatch.setattr(writing, "BLOCK_BYTES", 1 << 18)
    tracemalloc.start()
    pack(stream(), "out.h5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20  # of 16 MB
    with h5py.File("out.h5") as file:
        assert file["x"][:, -1].tolist() == list(range(200))


def test_sequences_are_padded_on_the_right():
    text = {"input_ids": [[5, 6], [], [7]], "labels": [[5, 6], [], [7]], "fixed": [[1], [2], [3]]}
    expected = {
        "input_ids": [[5, 6, 9], [9, 9, 9], [7, 9, 9]],
        "attention_mask": [[1, 1, 0], [0, 0, 0], [1, 0, 0]],
        "labels": [[5, 6, -100], [-100] * 3, [7, -100, -100]],
        "fixed": text["fixed"],
    }
    assert_same(packed(text, length=3, pad={"input_ids": 9}), expected)
    assert "attention_mask" not in packed(text, masks={})
    assert packed({"x": np.ones((1, 1), "i1")}, length={"x": 2})["x"].tolist() == [[1, 0]]


def test_floats_are_padded_with_a_mask_or_a_stated_value():
    signal = {"signal": [np.ones(2), np.ones(1)]}
    expected = {"signal": [[1.0, 1], [1, 0]], "mask": [[1, 1], [1, 0]]}
    assert_same(packed(signal, masks={"signal": "mask"}), expected)
    assert_same(packed(signal | {"mask": [[1, 1], [1]]}), expected)
    assert_same(packed(signal, pad={"signal": np.nan}), {"signal": [[1, 1], [1, np.nan]]})
    boxes = packed({"boxes": [[], [[1, 2]], []]}, pad={"boxes": -1})["boxes"]
    assert boxes.tolist() == [[[-1, -1]], [[1, 2]], [[-1, -1]]]
    edges = {"edges": [[[1], [2]], [[3, 4], [5, 6]]]}
    assert packed(edges, pad={"edges": -1})["edges"][0].tolist() == [[1, -1], [2, -1]]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ({"x": [[1, 2, 3], [1]]}, {"length": 2}, "length 3; raise length=2"),
        ({"x": [[1], [2]]}, {"length": 2}, "name those to pad"),
        ({"x": [[1], [2, 3]]}, {"length": 2**31}, r"at most 2\^30"),
        ({"x": [[0.5], [1.0, 2.0]]}, {}, "could not tell padding from values"),
        ({"y": [[1], [1, 2]]}, {}, "that the loss ignores"),
        ({"labels": [np.ones(1, "u1"), np.ones(2, "u1")]}, {}, "that the loss ignores"),
        ({"padding_mask": [[False], [False] * 2]}, {}, "with 0 or 1"),
        ({"x": [np.ones(1, "u1"), np.ones(2, "u1")]}, {"pad": {"x": -1}}, "-1, which uint8"),
        ({"x": [np.ones((1, 2), "u1"), np.ones((1, 3), "u1")]}, {}, "make them equal"),
        ({"x": [[1], 1]}, {}, r"sample 1 has the shape \(\)"),
        ({"x": [[[1], [1, 2]]]}, {}, "lists of unequal length"),
        ({"x": [1, None]}, {}, "'x' of sample 1 has a missing value"),
        ({"x": np.ma.masked_equal([1, 2], 2)}, {}, "missing value"),
        (pd.DataFrame({"x": pd.array([1, None], "Int64")}), {}, "sample 1 has a missing value"),
        (pd.DataFrame({"x": ["a"]}), {}, "holds text"),
        (pd.DataFrame({"x": pd.to_datetime(["2020"])}), {}, "holds a datetime64"),
        (pd.DataFrame([[1]]), {}, "0 cannot name a field"),
        ({"x": [{"a": 1}]}, {}, "holds a dict"),
        ({"x": [2**63]}, {}, "does not fit int64"),
        ({"x": [[BIG, 0.5]]}, {}, "would round"),
        ({"x": [2**24 + 1, 0.5]}, {}, "16777217, which float32 cannot hold"),
        ({"x": [1e300]}, {}, "which float32 cannot hold"),
        ({"x": np.array([0.5])}, {"dtypes": {"x": "int64"}}, "0.5, which int64"),
        ({"x": [np.float32(1), np.float64(1)]}, {}, "float32 and float64"),
        ({"x": [1], "y": [1, 2]}, {}, "unequal numbers of samples"),
        ({"x": [1]}, {"pad": {"z": 0}}, "pad= names 'z'"),
        ({"x": [1]}, {"drop": ["z"]}, "drop= names 'z'"),
        ([{"x": 1}, {"y": 1}], {}, "sample 1 has the fields"),
        ([(1, 2, 3)], {}, "give names="),
        ([], {}, "no samples"),
        ({"x": np.ones((0, 2))}, {}, "no samples"),
        ("data.csv", {}, "not the path"),
    ],
)
def test_what_cannot_be_stored_exactly_is_refused(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        pack(dataset, "out.h5", **options)
    assert os.listdir() == []


def test_a_failure_leaves_the_earlier_output():
    packed({"x": [1]})
    with pytest.raises(ValueError):
        pack({"x": [1e300]}, "out.h5")
    assert os.listdir() == ["out.h5"]
    with h5py.File("out.h5") as file:
        assert file["x"][()].tolist() == [1]


def test_only_its_own_earlier_output_is_replaced(tmp_path):
    packed({"x": [1]})
    assert_same(packed({"x": [2]}), {"x": [2]})
    (tmp_path / "out.h5").write_text("notes")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        packed({"x": [3]})
    assert_same(packed({"x": [3]}, overwrite=True), {"x": [3]})


def test_a_source_and_a_runs_records_are_never_replaced():
    def lazy_reader():
        with h5py.File("out.h5") as file:
            yield from rows(file)

    class Reader(list):
        def __init__(self):
            self.path = "./out.h5"

    packed({"x": [1, 2]})
    with pytest.raises(FileExistsError, match="source"):
        pack(Reader(), "out.h5")
    with pytest.raises(FileExistsError, match="source"), h5py.File("out.h5") as file:
        pack(file, "out.h5", overwrite=True)
    with pytest.raises(FileExistsError, match="source"):
        pack(lazy_reader(), "out.h5", overwrite=True)
    shutil.copy(train("mlp", "synthetic", "run", steps=1, **TINY).checkpoint, "copy.h5")
    for path in ("copy.h5", "run/metrics.jsonl", "run/best.h5"):
        with pytest.raises(FileExistsError, match="name another file"):
            pack({"x": [1]}, path, overwrite=True)


def test_train_gives_the_commands_result_on_any_ranks(lockstep, capsys):
    x = np.random.default_rng(0).normal(size=(16, 5)).astype("f4")
    np.savez("same.npz", x=x, y=np.arange(16) % 2)
    pack(zip(x, np.arange(16) % 2, strict=True), "a b;$c.h5")
    options = {"batch": 8, "grain": 4, "steps": 3, "shuffle": False, "threads": 1}
    expected = lockstep.train("plain", data="same.npz", hidden="4,3", **options)
    for ranks in (1, 2):
        result = train("mlp", "a b;$c.h5", f"run{ranks}", ranks, hidden=[4, 3], **options)
        assert (result.steps, result.finished, result.state_hash) == (3, True, expected)
        assert list(result.series("loss")) == [1, 2, 3] and result.checkpoint.is_file()
        assert "step 3/3" in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [1, 2])
def test_train_raises_with_the_binarys_message(ranks):
    with pytest.raises(TrainError, match="code 2: unknown option.*nearest is --lr.*all$") as caught:
        train("mlp", "synthetic", "run", ranks, learning_rate=1)
    assert caught.value.exit_code == 2


def test_train_says_how_to_get_the_binary(monkeypatch):
    monkeypatch.delenv("LOCKSTEP")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(FileNotFoundError, match=r"build the binary.*\$LOCKSTEP"):
        train("mlp", "synthetic", "run")


def start_long_run(ranks):
    script = f"""import lockstep, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
lockstep.train("mlp", "synthetic", "run", {ranks}, steps=10**6, time_limit=200, **{TINY})"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    python = subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes)
    assert any(line.startswith("step 1/") for line in python.stdout)
    return python


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_run_saves_and_stops_when_python_dies(ranks):
    python = start_long_run(ranks)
    python.kill()
    finish(python, expect=-signal.SIGKILL)
    deadline = time.monotonic() + 60
    while not checkpoints("run") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(checkpoints("run")) == 1


def test_a_stopped_run_is_unfinished_and_resumes():
    first = train("mlp", "synthetic", "run", steps=3, stop_at_step=1, **TINY)
    assert (first.steps, first.finished) == (1, False)
    assert list(train("mlp", "synthetic", "run", steps=3, **TINY).series()) == [1, 2, 3]


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_saves_the_run(ranks):
    python = start_long_run(ranks)
    os.killpg(python.pid, signal.SIGINT)  # as a terminal does
    result = finish(python, expect=-signal.SIGINT)
    assert "KeyboardInterrupt" in result.stderr and "the same command resumes" in result.stdout
    assert len(checkpoints("run")) == 1


def test_pack_and_train_import_no_pytorch():
    script = "import sys; sys.modules['torch'] = None; import lockstep; lockstep.train; "
    subprocess.run([sys.executable, "-c", script + "lockstep.pack({'x': [1]}, 'a.h5')"], check=True)
