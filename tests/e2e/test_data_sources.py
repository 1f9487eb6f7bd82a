"""Arrays whose values lie in other files or in many files, and damage to them."""

import gzip
import os
import resource
import subprocess

import data_files as files
import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from runner import BUILD

X, Y = files.samples((5,))
X = X.astype(np.float32)


@pytest.fixture
def read(lockstep, tmp_path):
    return files.Reader(lockstep, tmp_path)


def virtual(path, *parts):
    """Each part is (rows, source file, its shape, its rows)."""
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for rows, name, shape, source_rows in parts:
        source = h5py.VirtualSource(name, "x", shape)
        layout[rows] = source if source_rows is None else source[source_rows]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = Y
    return path


def unlimited(path, *mappings):
    """Each mapping is (first row, stride, block, source file, whether the source grows)."""
    endless = h5s.UNLIMITED
    creation = h5p.create(h5p.DATASET_CREATE)
    for start, stride, block, name, grows in mappings:
        space = h5s.create_simple((0, 5), (endless, 5))
        space.select_hyperslab((start, 0), (endless, 1), (stride, 1), (block, 5))
        source = h5s.create_simple((block, 5), (endless, 5) if grows else None)
        if grows:
            source.select_hyperslab((0, 0), (1, 1), (1, 1), (endless, 5))
        creation.set_virtual(space, name.encode(), b"x", source)
    with h5py.File(path, "w") as file:
        h5d.create(file.id, b"x", h5t.NATIVE_FLOAT, space, creation)
        file["y"] = Y
    return path


def test_every_source_of_a_nested_virtual_dataset_must_be_whole(read, tmp_path):
    files.hdf5(tmp_path / "even.h5", {"compression": "gzip"}, x=X[::2])
    files.hdf5(tmp_path / "odd.h5", x=np.vstack([X[:2], X[1::2]]).astype(">f8"))
    even = (np.s_[::2], "even.h5", (6, 5), None)
    virtual(tmp_path / "inner.h5", even, (np.s_[1::2], "odd.h5", (8, 5), np.s_[2:]))
    halves = [(rows, "inner.h5", X.shape, rows) for rows in (np.s_[:, :2], np.s_[:, 2:])]
    outer = virtual(tmp_path / "outer.h5", *halves)
    read.check(outer, X, Y)
    files.hdf5(tmp_path / "odd.h5", x=X[:7])
    assert "odd.h5:/x has the shape 7x5" in read.refusal(outer)
    (tmp_path / "odd.h5").unlink()
    assert "odd.h5:/x is missing" in read.refusal(outer)
    assert "no source fills 30 of its values, from row 1" in read.refusal(virtual(outer, even))
    assert "cycle" in read.refusal(virtual(outer, (np.s_[:], "outer.h5", X.shape, None)))


def test_unlimited_mappings_may_have_no_gap(read, tmp_path):
    for block in range(4):
        files.hdf5(tmp_path / f"day{block}.h5", x=X[3 * block : 3 * block + 3])
    data = unlimited(tmp_path / "a.h5", (0, 3, 3, "day%b.h5", False))
    read.check(data, X, Y)
    (tmp_path / "day2.h5").unlink()
    assert "day2.h5:/x is missing" in read.refusal(data, targets=False)

    for start in range(2):
        files.hdf5(tmp_path / f"camera{start}.h5", x=X[start::2])
    data = unlimited(data, (0, 2, 1, "camera0.h5", True), (1, 2, 1, "camera1.h5", True))
    read.check(data, X, Y)
    files.hdf5(tmp_path / "camera0.h5", x=X[:8:2])
    assert "camera0.h5:/x has the shape 4x5" in read.refusal(data)


def test_external_raw_files_must_be_whole(read, tmp_path):
    (tmp_path / "head.raw").write_bytes(b"junk" + X.tobytes()[:50])
    (tmp_path / "tail.raw").write_bytes(X.tobytes()[50:])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        ranges = [("head.raw", 4, 50), ("tail.raw", 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("x", X.shape, X.dtype, external=ranges)
        file["y"] = Y
    read.check(tmp_path / "a.h5", X, Y)
    (tmp_path / "tail.raw").write_bytes(X.tobytes()[50:-1])
    assert "tail.raw is truncated" in read.refusal(tmp_path / "a.h5")
    (tmp_path / "tail.raw").unlink()
    assert "tail.raw, which is missing" in read.refusal(tmp_path / "a.h5")


def test_a_dangling_link_is_not_passed_over(read, tmp_path):
    data = files.hdf5(tmp_path / "a.h5", x_small=X[:, :2], y=Y)
    with h5py.File(data, "a") as file:
        file["x"] = h5py.ExternalLink("gone.h5", "scans")
    assert "gone.h5:/scans, which is missing" in read.refusal(data)
    read.check(data, X[:, :2], Y, ignore_arrays="x")


def test_a_wrong_checksum_is_refused(read, tmp_path):
    checked = {"chunks": (4, 5), "fletcher32": True}
    for path in (
        files.npz(tmp_path / "a.npz", x=X, y=Y),
        files.hdf5(tmp_path / "a.h5", checked, x=X, y=Y),
    ):
        path.write_bytes(path.read_bytes().replace(X[9].tobytes(), X[8].tobytes()))
        assert "checksum" in read.refusal(path)


def test_shards_may_outnumber_the_descriptors(lockstep, tmp_path):
    x, y = files.samples((5,), count=600)
    x = x.astype(np.float32) / 255
    layout = h5py.VirtualLayout(x.shape, x.dtype)
    for i in range(300):
        rows = np.s_[2 * i : 2 * i + 2]
        files.hdf5(tmp_path / f"plain{i}.h5", x=x[rows], y=y[rows])
        files.hdf5(tmp_path / f"gzip{i}.h5", {"compression": "gzip"}, x=x[rows], y=y[rows])
        files.npz(tmp_path / f"{i}.npz", x=x[rows], y=y[rows])
        np.save(tmp_path / f"x{i}.npy", x[rows])
        with gzip.open(tmp_path / f"y{i}.npy.gz", "wb") as file:
            np.save(file, y[rows])
        layout[rows] = h5py.VirtualSource(f"plain{i}.h5", "x", (2, 5))
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = y

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    for pattern in ("plain*.h5", "gzip*.h5", "*.npz", "x*.npy", "virtual.h5"):
        out = tmp_path / "packed.h5"
        command = [BUILD / "lockstep", "pack", "--data", tmp_path / pattern, "--out", out]
        subprocess.run(command, check=True, preexec_fn=limit)
        with h5py.File(out) as file:
            np.testing.assert_array_equal(file["x"], x)
            np.testing.assert_array_equal(file["y"], y)
        os.remove(out)

    recipe = {"model": "mlp", "hidden": 4, "batch": 96, "grain": 16, "steps": 4}
    data = f"{tmp_path}/gzip*.h5,{tmp_path}/x*.npy"
    whole = files.npz(tmp_path / "whole.npz", x=np.vstack([x, x]), y=np.hstack([y, y]))
    expected = lockstep.train(tmp_path / "whole", data=whole, **recipe)
    assert lockstep.train(tmp_path / "shards", data=data, **recipe, threads=2) == expected
