import os
import subprocess
import sys
import tarfile

from runner import BUILD, ROOT, Lockstep


def make(*words):
    """Takes the program as it is: the flags that built it are not known here."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    subprocess.run(["make", "-C", ROOT, "-o", "all", *words], env=env, check=True)


def test_the_installed_program_trains_from_any_folder(tmp_path):
    make("install", f"BUILD={BUILD}", f"DESTDIR={tmp_path}/a stage", "PREFIX=/opt/lockstep")
    prefix = tmp_path / "a stage/opt/lockstep"
    recipe = prefix / "share/lockstep/jobs/recipes/fashion-mnist.ini"
    small = {"data": "synthetic", "val_data": "", "synthetic_shape": "1x8x8", "steps": 2}
    result = Lockstep(prefix / "bin/lockstep").json(
        "train", recipe, out="run", cwd=tmp_path, **small
    )
    assert (tmp_path / result["checkpoint"]).is_file()
    assert f"{ROOT}/" not in subprocess.check_output(["ldd", prefix / "bin/lockstep"], text=True)

    python = prefix / "share/lockstep/python"
    env = os.environ | {"PYTHONPATH": str(python)}
    script = "import lockstep; lockstep.pack({'x': [1]}, 'data.h5')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    assert (python / "lockstep_onnx.py").is_file() and (python / "lockstep/py.typed").is_file()


def test_the_source_archive_has_all_that_make_needs(tmp_path):
    make("dist", f"BUILD={tmp_path}")
    [archive] = tmp_path.glob("lockstep-*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path)
    source = tmp_path / archive.name.removesuffix(".tar.gz")
    for folder in ("src", "include", "jobs", "scripts", "tests/fixtures"):
        files = [
            path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"
        ]
        assert [file for file in files if not (source / file).exists()] == []
    assert (source / "pyproject.toml").is_file()
    make("-C", source, "--dry-run", "build/lockstep", "build/unit-tests")
