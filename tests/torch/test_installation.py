"""The package as users install it, and the README's round trip outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from runner import BUILD, ROOT, Lockstep

PACKAGE = ROOT / "src/python"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


def run(*words, **options):
    subprocess.run(words, check=True, **options)


def files_in(folder):
    return {str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file()}


def without_metadata(names):
    return {name for name in names if ".dist-info/" not in name and not name.endswith(".pyc")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    [path] = folder.iterdir()
    return path


def test_the_wheel_holds_only_the_package(wheel):
    version = re.search(r"^VERSION := (.*)", (ROOT / "Makefile").read_text(), re.M)[1]
    assert wheel.name == f"lockstep-{version}-py3-none-any.whl"
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if ".dist-info/" not in name} == without_metadata(
        files_in(PACKAGE)
    )


def git_url(folder):
    """A new repository, because the tests also run in a source archive, and before a commit."""
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "All")
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_round_trip(source, tmp_path, request):
    site, home = tmp_path / "site", tmp_path / "home"
    package = request.getfixturevalue("wheel") if source == "wheel" else git_url(tmp_path / "git")
    run(*PIP, "install", *OFFLINE, "--target", site, package)
    assert without_metadata(files_in(site)) == without_metadata(files_in(PACKAGE))

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    home.mkdir()
    (home / "example.py").write_text(f"{example}\nassert lockstep.__file__.startswith('{site}')\n")
    own = {"PYTHONPATH": str(site), "PATH": f"{BUILD}{os.pathsep}{os.environ['PATH']}"}
    env = Lockstep(env=own | {"LOCKSTEP": "", "OMPI_MCA_rmaps_base_oversubscribe": "1"}).env
    run(sys.executable, "example.py", cwd=home, env=env)
    assert list(home.glob("*/checkpoints/step-*.h5"))


def test_lockstep_onnx_is_found_in_the_scripts_folder_too(tmp_path):
    script = "import sys; sys.modules['h5py'] = None; from lockstep_onnx import accept, export"
    env = os.environ | {"PYTHONPATH": str(ROOT / "scripts")}
    run(sys.executable, "-c", script, cwd=tmp_path, env=env)
