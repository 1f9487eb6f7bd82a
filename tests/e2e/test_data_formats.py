"""Arrays and labels, as h5py, NumPy and MATLAB store them."""

import time

import data_files as files
import h5py
import numpy as np
import pytest

X, Y = files.samples()
LAST = X.transpose(0, 2, 3, 1)


@pytest.fixture
def read(lockstep, tmp_path):
    return files.Reader(lockstep, tmp_path)


def test_labels_from_one_are_refused_with_the_offset_and_never_shifted_unasked(lockstep, tmp_path):
    x, y = files.samples(count=20, classes=10)
    data = files.hdf5(tmp_path / "from-1.h5", x=x, y=y + 1)
    recipe = {"model": "mlp", "batch": 8, "steps": 2, "classes": 10}
    message = lockstep.refusal("train", data=data, out=tmp_path / "run", **recipe)
    assert "row 18: the label is 10" in message and "--label-offset 1" in message
    assert not (tmp_path / "run").exists()

    shifted = lockstep.train(tmp_path / "a", data=data, label_offset=1, **recipe)
    plain = files.hdf5(tmp_path / "from-0.h5", x=x, y=y)
    assert shifted == lockstep.train(tmp_path / "b", data=plain, **recipe)
    read = files.Reader(lockstep, tmp_path)
    read.check(data, x, y + 1)
    assert "11 classes (labels 1 to 10" in read.report["summary"]


@pytest.mark.parametrize(
    "stored",
    [
        *((Y % 2).astype(kind) for kind in (np.int64, np.uint8, np.float64, ">i2", bool)),
        (Y % 2)[:, None],
        (Y % 2)[None, :],
        np.eye(2)[Y % 2],
        np.eye(2, dtype=bool)[Y % 2].T,
    ],
    ids=lambda stored: f"{stored.dtype}{stored.shape}",
)
def test_labels_of_any_type_and_shape_are_the_same(read, tmp_path, stored):
    read.check(files.hdf5(tmp_path / "a.h5", x=X, y=stored), X, Y % 2)
    read.check(files.npz(tmp_path / "a.npz", x=X, y=stored), X, Y % 2)


@pytest.mark.parametrize(
    ("labels", "parts"),
    [
        ([0, 1, 1.5, 0], ["row 2", "1.5", "--loss mse"]),
        ([0, np.nan, 1, 0], ["row 1", "nan"]),
        ([0, 1, 2], ["3 targets", "4 samples"]),
        ([1, -1, 1, 1], ["row 1", "-1", "--label-offset"]),
        ([[1, 0], [0, 1], [1, 1], [1, 0]], ["row 2", "one-hot"]),
        ([b"a", b"b", b"a", b"b"], ["plain numbers"]),
    ],
)
def test_bad_labels_are_named(read, tmp_path, labels, parts):
    message = read.refusal(files.hdf5(tmp_path / "a.h5", x=np.ones((4, 3)), y=np.array(labels)))
    assert all(part in message for part in parts), message


def test_one_array_is_the_same_in_every_order_of_axes_and_bytes(read, tmp_path):
    floats = X.astype(np.float32) / 7
    for x in (X, floats):
        last = x.transpose(0, 2, 3, 1)
        big_endian = x.dtype.newbyteorder(">")
        read.check(files.npy(tmp_path, np.asfortranarray(x), Y), x, Y)
        read.check(files.npy(tmp_path, np.asfortranarray(last).astype(big_endian), Y), x, Y)
        read.check(files.hdf5(tmp_path / "a.h5", x=x.astype(big_endian), y=Y), x, Y)
        read.check(files.hdf5(tmp_path / "a.h5", x=last, y=Y), x, Y)
        read.check(files.matlab(tmp_path / "a.mat", X=x, Y=Y.astype(float)), x, Y)
        read.check(files.matlab(tmp_path / "a.mat", X=x.transpose(2, 3, 1, 0), Y=Y), x, Y)
        gzip = {"compression": "gzip"}
        read.check(files.matlab(tmp_path / "a.mat", gzip, X=last, Y=Y[:, None]), x, Y)


@pytest.mark.parametrize("kind", [bool, np.int8, np.uint16, np.int64, np.float16, np.float64])
def test_every_plain_type_keeps_its_values(read, tmp_path, kind):
    x = (X % 100).astype(kind)
    read.check(files.hdf5(tmp_path / "a.h5", x=x, y=Y), x, Y)
    assert f"{x.dtype}, values 0 to {int(x.max())}" in read.report["summary"]
    fingerprint = read.report["fingerprint"]
    swapped = x.astype(x.dtype.newbyteorder(">"))
    read.check(files.hdf5(tmp_path / "a.h5", {"chunks": True}, x=swapped, y=Y), x, Y)
    read(files.npz(tmp_path / "a.npz", x=x.astype(np.float32), y=Y))
    assert read.report["fingerprint"] == fingerprint


def test_an_ambiguous_shape_needs_a_stated_layout(read, tmp_path):
    x, y = files.samples((3, 5, 3))
    data = files.hdf5(tmp_path / "a.h5", x=x, y=y)
    assert "--data-layout nchw or --data-layout nhwc" in read.refusal(data)
    read.check(data, x, y, data_layout="nchw")
    read.check(data, x.transpose(0, 3, 1, 2), y, data_layout="NHWC")
    assert "4 axes" in read.refusal(files.hdf5(data, x=x[:, 0], y=y), data_layout="nchw")

    square = X.reshape(12, -1)[:, :12]
    data = files.matlab(tmp_path / "a.mat", x=square, y=Y)
    assert "--data-layout nf or --data-layout fn" in read.refusal(data)
    read.check(data, square.T, Y, data_layout="fn")


@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 4, 4), (2, 3, 5), (8, 4, 4), (4, 8, 12)])
def test_ordinary_images_need_no_layout(read, tmp_path, shape):
    x, y = files.samples(shape)
    read.check(files.hdf5(tmp_path / "a.h5", x=x / 255, y=y), x / 255, y)


@pytest.mark.parametrize(
    "storage",
    [
        {"chunks": (5, 3, 8, 6)},
        {"chunks": (1, 3, 8, 6), "compression": "gzip"},
        {"chunks": (5, 2, 3, 4), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (7, 3, 8, 6), "compression": "lzf"},
        {"chunks": (64, 3, 8, 6), "compression": "lzf", "maxshape": (None, 3, 8, 6)},
    ],
    ids=str,
)
def test_chunks_and_filters_change_nothing(read, tmp_path, storage):
    x = X // 128  # so that it does compress
    read.check(files.hdf5(tmp_path / "a.h5", storage, x=x, y=Y), x, Y)


def test_an_unknown_filter_is_named(read, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["y"] = Y
        options = {"chunks": X.shape, "compression": 32015, "allow_unknown_filter": True}
        x = file.create_dataset("x", X.shape, X.dtype, **options)
        x.id.write_direct_chunk((0, 0, 0, 0), b"zstd")
    assert "filter 32015 ('zstd')" in read.refusal(tmp_path / "a.h5")


@pytest.mark.parametrize("chunk_rows", [1000, 12_000])
def test_large_chunks_do_not_make_a_shuffled_epoch_crawl(lockstep, tmp_path, chunk_rows):
    """Decoding a chunk for each sample would take minutes. One size is cached, one unpacked."""
    x, y = files.samples((800,), count=12_000)
    x //= 64
    recipe = {
        "model": "mlp",
        "hidden": 4,
        "batch": 500,
        "grain": 100,
        "epochs": 1,
        "divide_by": 255,
    }
    storage = {"chunks": (chunk_rows, 800), "compression": "gzip", "compression_opts": 1}
    plain = files.hdf5(tmp_path / "plain.h5", x=x, y=y)
    chunked = files.hdf5(tmp_path / "chunked.h5", storage, x=x, y=y)
    start = time.monotonic()
    expected = lockstep.train(tmp_path / "a", data=plain, **recipe)
    middle = time.monotonic()
    assert lockstep.train(tmp_path / "b", data=chunked, **recipe) == expected
    assert time.monotonic() - middle < 5 + 5 * (middle - start)


def test_arrays_are_found_by_their_usual_names_or_by_option(read, tmp_path):
    for x_name, y_name in [("Images", "LABELS"), ("data", "label"), ("train/x", "train/y")]:
        read.check(files.hdf5(tmp_path / "a.h5", **{x_name: X, y_name: Y, "ids": Y + 5}), X, Y)
    keras = files.npz(tmp_path / "a.npz", x_train=X, y_train=Y, x_test=X[:4], y_test=Y[-4:])
    assert "--x-name: 'x_train', 'y_train', 'x_test'" in read.refusal(keras)
    read.check(keras, X[:4], Y[-4:], x_name="x_test")
    read.check(f"{keras}:x_test", X[:4], Y[-4:])
    odd = files.hdf5(tmp_path / "b.h5", scans=X, grades=Y)
    read.check(odd, X, Y, x_name="/scans", y_name="Grades")
    assert "'grades', 'scans'" in read.refusal(odd, x_name="scan")
    assert list(read(odd, x_name="scans", y_name="absent", targets=False)) == ["schema", "x"]


def test_several_files_are_one_set(read, tmp_path):
    for number, rows in ((1, slice(0, 5)), (2, slice(5, 6)), (10, slice(6, 12))):
        files.hdf5(tmp_path / f"part{number}.h5", x=X[rows], y=Y[rows])
    read.check(tmp_path / "part*.h5", X, Y)
    head = files.npz(tmp_path / "head.npz", x=LAST[:6], y=Y[:6])
    read.check(f"{head},{tmp_path / 'part10.h5'}", X, Y)
    files.hdf5(tmp_path / "part3.h5", x=X[:, :1], y=Y)
    assert "part3.h5:/x has 1x8x6" in read.refusal(tmp_path / "part*.h5")
    assert "no file matches" in read.refusal(tmp_path / "none*.h5")


def test_links_and_virtual_datasets_lead_into_other_files(read, tmp_path):
    files.hdf5(tmp_path / "real.h5", padding=X[::-1], images=X, labels=Y)
    layout = h5py.VirtualLayout(Y.shape, Y.dtype)
    layout[:] = h5py.VirtualSource(tmp_path / "real.h5", "labels", Y.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = h5py.ExternalLink("real.h5", "images")
        file.create_virtual_dataset("y", layout)
    read.check(tmp_path / "a.h5", X, Y)


def test_two_single_arrays_can_be_paired_by_hand(read, tmp_path):
    np.save(tmp_path / "scans.npy", X)
    np.save(tmp_path / "grades.npy", Y)
    read.check(f"{tmp_path / 'scans.npy'}+{tmp_path / 'grades.npy'}", X, Y)
    assert "scans.npy+LABELS" in read.refusal(tmp_path / "scans.npy")
    assert list(read(tmp_path / "scans.npy", targets=False)) == ["schema", "x"]


def test_cifar_100_gives_its_fine_labels(read, tmp_path):
    x, y = files.samples((3, 32, 32))
    read.check(files.cifar(tmp_path / "train.bin", x, y + 15, y + 90), x, y + 90)


def test_a_damaged_or_unfinished_file_is_refused(read, tmp_path):
    for path in (
        files.hdf5(tmp_path / "a.h5", x=X, y=Y),
        files.npz(tmp_path / "a.npz", x=X, y=Y),
        files.npy(tmp_path, X, Y),
        files.idx(tmp_path, X, Y, ".gz"),
    ):
        path.write_bytes(path.read_bytes()[:-100])
        message = read.refusal(path)
        assert "truncated" in message and path.name in message and "HDF5-DIAG" not in message
    for chunks in (None, (1, 100_000)):
        with h5py.File(tmp_path / "b.h5", "w") as file:
            file.create_dataset("x", (1_000_000, 100_000), np.float32, chunks=chunks)
        assert "written" in read.refusal(tmp_path / "b.h5")
    x = X.astype(float)
    x[7, 0, 0, 2] = np.inf
    assert "row 7: value 2 is inf" in read.refusal(files.hdf5(tmp_path / "c.h5", x=x, y=Y))
