"""The double catches planted faults, and passes the same programs once they are mended."""

import pytest
from runner import BUILD, Lockstep

PROGRAM = BUILD / "planted-faults"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="built without the CUDA headers")

WRONG = "wrong result"
FAULTS = [
    ("missing_barrier", 1, WRONG),
    ("divergent_shuffle", 1, "others of their block never reach"),
    ("missing_event_wait", 1, WRONG),
    ("missing_synchronise", 1, WRONG),
    ("early_reuse_of_pinned_memory", 1, WRONG),
    ("overrun", 1, "ran over the edge of an allocation"),
    ("overrun_within_alignment", 1, "ran over the edge of an allocation of 12 bytes"),
    ("misaligned_vector", 1, "misaligned access"),
    ("host_pointer", 1, "was given a host pointer"),
    ("host_reads_device_memory", 1, "the host touched device memory"),
    ("empty_grid", 1, "a grid of 0x1x1 blocks"),
    ("short_leading_dimension", 1, "has 8 rows but a leading dimension of 4"),
    ("long_leading_dimension", 1, WRONG),
    ("lost_workspace", 1, "no workspace of its own"),
    ("result_in_workspace", 1, "operand and workspace overlap"),
    ("first_library_call_in_capture", 1, "for the first time during capture"),
    ("allocation_in_capture", 1, "an allocation is illegal during capture"),
    ("synchronise_in_capture", 1, "illegal during its capture"),
    ("mismatched_collectives", 2, "mismatched collectives"),
    ("unpolled_collective", 1, WRONG),
    ("order_dependent_sum", 3, WRONG),
]


@pytest.mark.parametrize(("fault", "ranks", "message"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_planted_fault_is_caught(fault, ranks, message):
    run = Lockstep(PROGRAM, {"CUDA_DOUBLE_GPUS": "0,1,2", "OMPI_MCA_ess_singleton_isolated": "1"})
    run(fault, "mended", np=ranks)
    planted = run(fault, "planted", np=ranks, expect=None)
    assert planted.returncode != 0
    assert message in planted.stderr
