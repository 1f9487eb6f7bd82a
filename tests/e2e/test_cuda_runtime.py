"""NCCL's modes and errors, and old GPUs, through the test double. This is no run on a GPU."""

import pytest
from runner import Lockstep
from test_cuda import PROGRAM, THREE_GPUS, TINY, with_rank_in

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="built without the CUDA headers")


def test_blocking_nccl_and_a_shared_gpu_give_one_ranks_bits(tmp_path):
    gpu = Lockstep(PROGRAM, THREE_GPUS)
    alone = gpu.train(tmp_path / "alone", **TINY)
    assert gpu.train(tmp_path / "blocking", np=2, env={"NCCL_COMM_BLOCKING": "1"}, **TINY) == alone
    sharing = "CUDA_DOUBLE_GPUS=0 LOCKSTEP_NCCL_SHARES_GPU=1 NCCL_HOSTID=host$RANK"
    result = with_rank_in(sharing, "train", out=tmp_path / "shared", np=2, **TINY)
    assert "shared by 2 ranks" in result.stdout
    gpu("diff", tmp_path / "alone", tmp_path / "shared")


def test_a_communicator_that_fails_to_start_is_aborted(tmp_path):
    one_host = "CUDA_DOUBLE_GPUS=0 LOCKSTEP_NCCL_SHARES_GPU=1"
    result = with_rank_in(one_host, "train", out=tmp_path, np=2, expect=1, **TINY)
    assert "aborts its failed communicator" in result.stderr
    assert "ncclCommInitRankConfig failed: invalid usage" in result.stderr


def test_an_abort_that_hangs_does_not_hide_the_error(tmp_path):
    variable = 'CUDA_DOUBLE_BREAK=$([ "$RANK" = 0 ] || echo nccl:5)'
    result = with_rank_in(variable, "train", out=tmp_path, np=2, expect=1, **{**TINY, "steps": 9})
    aborted = result.stderr.index("rank 1 aborts its failed communicator")
    assert "network error" in result.stderr[aborted:]


def test_a_bf16_recipe_is_refused_on_a_gpu_without_bf16(tmp_path):
    gpu = Lockstep(PROGRAM, {"CUDA_DOUBLE_SM": "75"})
    message = gpu.refusal("train", out=tmp_path, precision="bf16", **TINY)
    assert "bf16 needs compute capability 8.0 or newer, but Test Double has 7.5" in message
