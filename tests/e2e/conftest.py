import pytest
from runner import BUILD, Lockstep


@pytest.fixture(scope="session")
def lockstep():
    return Lockstep()


@pytest.fixture(params=["cpu", "double"])
def back_end(request):
    """The program on the CPU, and on three GPUs of the CUDA double."""
    if request.param == "cpu":
        return Lockstep()
    if not (BUILD / "lockstep-double").exists():
        pytest.skip("built without the CUDA headers")
    gpus = {"CUDA_DOUBLE_GPUS": "0,1,2", "OPENBLAS_NUM_THREADS": "1"}
    return Lockstep(BUILD / "lockstep-double", gpus)
