"""The build says what it leaves out, and a program with CUDA starts without its libraries."""

import os
import subprocess

from runner import BUILD, ROOT


def make(folder, *words):
    outer = ("MAKE", "CUDA", "CUDNN", "NCCL", "NVCC")
    env = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    command = ["make", f"BUILD={folder}/build", f"CUDA_HOME={folder}", *words]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def test_without_nvcc_the_cuda_tests_are_skipped_aloud(tmp_path):
    result = make(tmp_path, "cuda-double")
    assert result.returncode == 0
    assert "SKIPPED" in result.stdout and "nvcc was not found" in result.stdout


def test_a_toolkit_with_an_old_cudnn_and_no_nccl_gets_a_clear_word(tmp_path):
    for file in ["bin/nvcc", "include/cublas_v2.h", "include/nvtx3/nvToolsExt.h"]:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    (tmp_path / "include/cublas_v2.h").write_text("#define CUBLAS_VER_MAJOR 12\n")
    (tmp_path / "include/cudnn.h").write_text("#define CUDNN_MAJOR 8\n")
    words = ["cuda-double", "CPPFLAGS=-nostdinc"]
    lenient, strict = make(tmp_path, *words), make(tmp_path, *words, "CUDA=1")
    assert lenient.returncode == 0 and "Building for the CPU only" in lenient.stderr
    assert strict.returncode != 0 and "of: cuDNN 9+ NCCL 2.14+ (" in strict.stderr


def test_a_toolkit_without_cudnn_frontend_says_how_to_get_it(tmp_path):
    files = {
        "bin/nvcc": "",
        "include/nvtx3/nvToolsExt.h": "",
        "include/cublas_v2.h": "#define CUBLAS_VER_MAJOR 13\n",
        "include/cudnn.h": "#define CUDNN_MAJOR 9\n",
        "include/nccl.h": "#define NCCL_VERSION_CODE 22800\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    lenient, strict = make(tmp_path, "cuda-double"), make(tmp_path, "cuda-double", "CUDA=1")
    assert lenient.returncode == 0 and "SKIPPED" in lenient.stdout
    assert "Building for the CPU only" in lenient.stderr and strict.returncode != 0
    for result in (lenient, strict):
        assert '"make deps", or set CUDNN_FRONTEND_ROOT' in result.stderr


def test_the_program_needs_no_cuda_library_to_start():
    needed = subprocess.check_output(["ldd", BUILD / "lockstep"], text=True)
    assert "libmpi" in needed
    assert not [name for name in ["libcuda", "libcublas", "libcudnn", "libnccl"] if name in needed]
