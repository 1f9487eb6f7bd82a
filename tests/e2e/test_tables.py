"""Tables as pandas saves them, through whole runs."""

import h5py
import numpy as np
import pandas as pd
import pytest
from layouts import check_one_result

MLP = {"model": "mlp", "hidden": 8, "batch": 8, "grain": 2, "steps": 6}


def birds(rows=24):
    random = np.random.default_rng(3)
    frame = pd.DataFrame(
        {
            "RingId": random.permutation(rows) + 500,
            "wing": random.random(rows),
            "eggs": random.integers(0, 5, rows),
            "mass": random.integers(0, 64, rows).astype(np.float32) / 8,
            "adult": random.random(rows) < 0.5,
            "seen": pd.date_range("2000-03-01 06:00", periods=rows, freq="5D"),
            "island": random.choice(["Skye", "Mull", "Île d'Yeu"], rows),
            "label": np.arange(rows) % 3,
        }
    )
    frame.loc[[2, 9], "wing"] = np.nan
    frame.loc[4, ["seen", "island"]] = None
    return frame


def test_a_table_with_text_and_gaps_gives_one_result_on_any_layout(lockstep, tmp_path):
    birds().to_csv(tmp_path / "a.csv")
    check_one_result(lockstep, tmp_path, {**MLP, "data": tmp_path / "a.csv"})


def test_a_run_reads_later_tables_by_its_own_columns(lockstep, tmp_path):
    frame, run = birds(), tmp_path / "run"
    frame.to_csv(tmp_path / "a.csv")
    output = lockstep("train", data=tmp_path / "a.csv", out=run, **MLP).stdout
    assert "categories: 'island' (3)" in output and "left out as identifiers: 'RingId'" in output

    few = frame.iloc[[9, 4, 0], ::-1].drop(columns=["label", "RingId"])
    few.to_csv(tmp_path / "few.csv", sep=";", decimal=",", index=False)
    scores = {}
    for name in ("a", "few"):
        lockstep("predict", run, data=tmp_path / f"{name}.csv", out=tmp_path / f"{name}.h5")
        with h5py.File(tmp_path / f"{name}.h5") as file:
            scores[name] = file["output"][:]
    np.testing.assert_allclose(scores["few"], scores["a"][[9, 4, 0]], atol=1e-6)


def test_a_frame_trains_alike_from_hdf5_csv_and_a_packed_file(lockstep, tmp_path):
    frame = birds().drop(columns="island")
    frame["label"] = frame["label"].where(frame.index != 7)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_hdf(tmp_path / "a.h5", key="field/birds", complevel=1)
    lockstep("pack", data=tmp_path / "a.h5", out=tmp_path / "packed.h5")
    sets = [tmp_path / name for name in ("a.csv", "a.h5", "packed.h5")]
    assert len({lockstep.train(f"{data}.run", data=data, **MLP) for data in sets}) == 1


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
def test_pickled_parts_of_a_frame_are_refused(lockstep, tmp_path):
    data, out = tmp_path / "a.h5", tmp_path / "packed.h5"
    birds().to_hdf(data, key="fixed")
    birds().to_hdf(data, key="table", format="table")
    assert "several frames" in lockstep.refusal("pack", data=data, out=out)
    assert "table format" in lockstep.refusal("pack", data=f"{data}:table", out=out)
    assert "'island' as a Python pickle" in lockstep.refusal("pack", data=f"{data}:fixed", out=out)
    lockstep("pack", data=f"{data}:fixed", ignore_columns="island", out=out)
