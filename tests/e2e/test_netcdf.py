"""netCDF files give the values that the netCDF library reads from them."""

import data_files as files
import netCDF4
import numpy as np
import pytest
from captured_files import echo_model
from layouts import check_one_result

X, Y = files.samples((5,))
Y = Y.astype(np.int8)
CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


@pytest.fixture
def read(lockstep, tmp_path):
    return files.Reader(lockstep, tmp_path)


def netcdf(path, kind="NETCDF4", unlimited="", **variables):
    """Each variable is (dimensions, stored values, attributes)."""
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.title = "odd"
        for dimensions, values, _ in variables.values():
            for name, extent in zip(dimensions.split(), values.shape, strict=True):
                if name not in file.dimensions:
                    file.createDimension(name, None if name == unlimited else extent)
        for name, (dimensions, values, attributes) in variables.items():
            fill = attributes.get("_FillValue")
            variable = file.createVariable(name, values.dtype, dimensions.split(), fill_value=fill)
            variable.setncatts({k: v for k, v in attributes.items() if k != "_FillValue"})
            variable.set_auto_maskandscale(False)
            variable[:] = values
    return path


def table(path, x, attributes, kind="NETCDF4", unlimited=""):
    return netcdf(path, kind, unlimited, data=("time f", x, attributes), label=("time", Y, {}))


@pytest.mark.parametrize(
    ("kind", "unlimited", "dtype", "attributes"),
    [
        (CLASSIC[0], "time", "i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3)}),
        (CLASSIC[1], "", "i1", {"_Unsigned": "true", "scale_factor": 0.3}),
        (CLASSIC[2], "time", "u2", {"add_offset": -7.0, "valid_range": np.uint16([0, 255])}),
        ("NETCDF4", "time", "i1", {"_Unsigned": "true"}),
        ("NETCDF4_CLASSIC", "", "i4", {"scale_factor": 1e-3, "_FillValue": -1}),
    ],
)
def test_values_are_unpacked(read, tmp_path, kind, unlimited, dtype, attributes):
    data = table(tmp_path / "a.nc", X.astype(dtype), attributes, kind, unlimited)
    with netCDF4.Dataset(data) as file:
        read.check(data, file["data"][:].data, Y)


@pytest.mark.parametrize(
    ("kind", "gap", "attributes", "cause"),
    [
        ("NETCDF4", -99, {"_FillValue": -99}, "fill value -99 (_FillValue)"),
        ("NETCDF4", netCDF4.default_fillvals["f4"], {}, "netCDF's default"),
        (CLASSIC[0], 1e20, {"missing_value": np.float32([-1, 1e20])}, "(missing_value)"),
        (CLASSIC[0], 300, {"valid_max": np.float32(255)}, "300, outside the valid range"),
    ],
)
def test_a_gap_is_refused_with_its_place(read, tmp_path, kind, gap, attributes, cause):
    x = X.astype(np.float32)
    x[7, 2] = gap
    message = read.refusal(table(tmp_path / "a.nc", x, attributes, kind))
    assert "data[7, 2] is missing" in message and cause in message


def test_targets_are_unpacked_and_may_have_no_gap(read, tmp_path):
    def data(**attributes):
        y = ("n", Y.astype("i2"), attributes)
        return netcdf(tmp_path / "a.nc", x=("n f", X, {}), y=y)

    read.check(data(scale_factor=0.25), X, Y[:, None] / 4, loss="mse")
    assert "y[8] is missing" in read.refusal(data(_FillValue=2), loss="mse")


@pytest.mark.parametrize("kind", ["NETCDF4", CLASSIC[0]])
def test_dimensions_name_the_axes_and_coordinates_are_not_data(read, tmp_path, kind):
    cube = np.arange(6**4, dtype=np.float32).reshape(6, 6, 6, 6)
    axis = np.arange(6.0)
    data = netcdf(
        tmp_path / "a.nc",
        kind,
        "y",
        x=("x", axis, {}),
        y=("y", axis, {}),
        data=("y x sample band", cube, {}),
        target=("y sample x", cube[0], {}),
    )
    read.check(data, cube.transpose(2, 3, 0, 1), cube[0].transpose(1, 0, 2), loss="mse")


def test_predict_finds_the_samples_where_training_did(lockstep, tmp_path):
    x = np.float32(X[:5] / 255)
    data = netcdf(tmp_path / "a.nc", data=("level site", x.T, {}), label=("site", Y[2:7], {}))
    twin = files.npz(tmp_path / "a.npz", x=x, y=Y[2:7])
    lockstep.train(tmp_path / "run", data=data, model="mlp", hidden=4, batch=5, steps=1)
    for name, path in {"a.csv": data, "b.csv": twin}.items():
        lockstep("predict", tmp_path / "run", data=path, out=tmp_path / name)
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()


def test_a_sole_record_variable_is_not_padded_and_a_short_file_is_refused(read, tmp_path):
    x = X.astype("i2")
    data = netcdf(tmp_path / "a.nc", CLASSIC[0], "time", rain=("time f", x, {}))
    np.testing.assert_array_equal(read(data, targets=False)["x"], x)
    data.write_bytes(data.read_bytes()[:-30])
    assert "truncated" in read.refusal(data, targets=False)


def test_unpacked_values_give_one_result(lockstep, tmp_path):
    data = table(tmp_path / "a.nc", X.astype("i2"), {"scale_factor": 0.01}, CLASSIC[0], "time")
    recipe = {"model": "mlp", "hidden": 4, "batch": 6, "grain": 2, "steps": 4, "data": data}
    check_one_result(lockstep, tmp_path, recipe)


@pytest.mark.parametrize("kind", [CLASSIC[0], "NETCDF4"])
def test_named_fields_keep_their_gaps(lockstep, tmp_path, kind):
    heights = np.array([[1, -999], [3, 4]], np.float32)
    cover = np.array([7, -1], np.int16)
    data = netcdf(
        tmp_path / "a.nc",
        kind,
        "time",
        cover=("time", cover, {"_FillValue": -1}),
        heights=("time f", heights, {"_FillValue": -999}),
    )
    model = echo_model(tmp_path / "net.lockstep", {"cover": cover, "heights": heights})
    run, out = tmp_path / "run", tmp_path / "out.csv"
    lockstep.train(run, model=model, data="synthetic", steps=1)
    assert "--void-label -1" in lockstep.refusal("predict", run, data=data, out=out)
    lockstep("predict", run, data=data, out=out, void_label=-1)
    found = np.loadtxt(out, delimiter=",", skiprows=1)[:, 1:]
    assert np.array_equal(found, [[7, 1, np.nan], [-1, 3, 4]], equal_nan=True)
