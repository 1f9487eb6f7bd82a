"""On the CPU, a recipe has one hash anywhere. See "Golden hashes" in docs/developing.md."""

import json
import subprocess

import h5py
import numpy as np
import pandas as pd
import pytest
from files import write_hdf5
from golden import GOLDEN, golden_hash, numerics_version, selftest_hashes
from golden_cases import golden_cases
from runner import Lockstep

RECORD = json.loads(GOLDEN.read_text())
HASHES = RECORD["hashes"]
OF_SELFTEST = {name: got for name, got in HASHES.items() if name.startswith("selftest/")}
OF_CASES = [name for name in HASHES if name not in OF_SELFTEST]

# Does what code linked with -ffast-math does as it loads.
FLUSHING_LIBRARY = """
[[gnu::constructor]] static void flush_to_zero() {
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  asm volatile("msr fpcr, %0" : : "r"(1UL << 24));
#endif
}
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return golden_cases(tmp_path_factory.mktemp("golden"))


def test_the_hashes_cover_every_case_and_belong_to_this_numerics_version(lockstep, cases):
    assert list(cases) == OF_CASES
    assert numerics_version(lockstep) == RECORD["numerics"]


@pytest.mark.parametrize("name", OF_CASES)
def test_a_run_gives_its_golden_hash(lockstep, cases, tmp_path, name):
    assert golden_hash(lockstep, tmp_path, cases[name] | {"threads": 2}) == HASHES[name]


def test_selftest_gives_its_golden_hashes(lockstep):
    assert selftest_hashes(lockstep) == OF_SELFTEST


def test_a_library_that_flushes_subnormals_changes_no_bit(cases, tmp_path):
    library = tmp_path / "flush.so"
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=FLUSHING_LIBRARY, text=True, check=True)
    name = "data/subnormal/fp32"
    flushing = Lockstep(env={"LD_PRELOAD": str(library)})
    assert golden_hash(flushing, tmp_path / "run", cases[name]) == HASHES[name]


def test_long_doubles_are_refused_because_processors_round_them_differently(lockstep, tmp_path):
    arrays = write_hdf5(tmp_path / "arrays.h5", x=np.ones((4, 3), np.int16), y=np.arange(4) % 2)
    with h5py.File(arrays, "a") as file:
        file["x"].attrs["scale_factor"] = np.longdouble(0.1)
    frame = pd.DataFrame({"a": np.arange(4, dtype=np.longdouble), "label": np.arange(4) % 2})
    frame.to_hdf(tmp_path / "frame.h5", key="frame")
    for data in (arrays, tmp_path / "frame.h5"):
        assert "more than 64 bits" in lockstep.refusal("plan", model="mlp", batch=2, data=data)
