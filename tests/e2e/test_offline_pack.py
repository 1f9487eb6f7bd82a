"""The pack's one command runs in a root that has only a shell, Python and the C library."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from runner import BUILD, ROOT

TOOLS = ["bash", "dirname", "env"]
PYTHON = Path(sys.executable).resolve()
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
ENTER = """
for folder in dev proc sys; do mount --rbind "/$folder" "$0/$folder"; done
mount --bind "$1" "$0/$1"
exec chroot "$0" /bin/env -i PATH=/bin PYTHON="$2" /lockstep-pack/check cpu
"""


def can_change_root():
    trial = "mount --rbind /dev /mnt && chroot / true"
    command = ["sh", "-c", f"unshare --mount sh -c '{trial}'"]
    return subprocess.run(command, capture_output=True).returncode == 0


def make_bare_root(root):
    for folder in ["bin", "dev", "etc", "proc", "sys", "tmp"]:
        (root / folder).mkdir(parents=True)
    (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/bash\n")
    programs = [shutil.copy(shutil.which(tool), root / "bin") for tool in TOOLS] + [PYTHON]
    (root / STANDARD_LIBRARY.relative_to("/")).mkdir(parents=True)
    libraries = set(
        re.findall(r"\s(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
    )
    libc = next(Path(library) for library in libraries if "libc.so" in library)
    rest = ["libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libresolv.so.2"]
    for library in [PYTHON, *map(Path, libraries), *map(libc.with_name, rest)]:
        (root / library.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library.relative_to("/"))


@pytest.mark.skipif(not can_change_root(), reason="needs the rights to mount and to change root")
def test_the_pack_is_small_and_checks_a_bare_machine(tmp_path):
    archive, root = tmp_path / "pack.tar.gz", tmp_path / "root"
    subprocess.run([ROOT / "scripts/offline/pack.sh", BUILD / "lockstep", archive], check=True)
    assert archive.stat().st_size < 60 << 20
    make_bare_root(root)
    subprocess.run(["tar", "-C", root, "-xf", archive], check=True)
    command = ["unshare", "--mount", "sh", "-ec", ENTER, root, STANDARD_LIBRARY, PYTHON]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    verdicts = (root / "lockstep-check/verdicts.txt").read_text()
    for case in ["ops/fp32", "layouts/gpt, 2 ranks", "layouts/cnn, resumed", "benchmark/mlp"]:
        assert f"{case}: passed" in verdicts
    assert "grains: SKIPPED: it needs a GPU" in verdicts
