"""Several hosts on one machine. Each has a name and a network namespace, and a link to one bridge.
All that lies within namespaces of the test's own, whose processes end with the first."""

import os
import shutil
import subprocess
from pathlib import Path

from faults import wait_for
from runner import Lockstep

PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
NAMES = ["host1", "host2", "host3", "host4"]

# It ends when its input is closed. mpirun outlives the ranks until TCP gives up on a lost host,
# which takes 15 minutes by default, and 6 s here.
NETWORK = """\
set -e
mount -t tmpfs none /run
mount --bind hosts /etc/hosts
ip link set lo up
echo 4 > /proc/sys/net/ipv4/tcp_retries2
ip link add switch type bridge
ip address add 10.77.0.254/24 dev switch
ip link set switch up
for n in 1 2 3 4; do
  ip netns add host$n
  ip link add port$n type veth peer name eth0 netns host$n
  ip link set port$n master switch up
  ip -n host$n address add 10.77.0.$n/24 dev eth0
  ip -n host$n link set eth0 up
  ip -n host$n link set lo up
done
touch started
cat
"""

# In place of ssh.
REMOTE_SHELL = """\
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


def why_hosts_cannot_start():
    if missing := [name for name in ("ip", "tc", "nsenter") if not shutil.which(name, path=PATH)]:
        return f"{', '.join(missing)} not installed"
    trial = [*NAMESPACES, "sh", "-c", "ip link add switch type bridge && ip link add type veth"]
    result = subprocess.run(trial, env={"PATH": PATH}, capture_output=True, text=True)
    return result.stderr.strip() or "no namespaces" if result.returncode != 0 else None


class Hosts(Lockstep):
    """The program, with a rank on each of `hosts`."""

    def __init__(self, home):
        self.home = Path(home)
        mpi = {
            "btl": "self,tcp",
            "btl_tcp_if_include": "10.77.0.0/24",
            "oob_tcp_if_include": "10.77.0.0/24",
            "plm_rsh_agent": str(self.home / "remote-shell"),
            "plm_rsh_no_tree_spawn": "1",
            "routed": "direct",
        }
        super().__init__(env={"PATH": PATH} | {"OMPI_MCA_" + key: mpi[key] for key in mpi})

    def __enter__(self):
        addresses = [f"10.77.0.{n} {name}" for n, name in enumerate(NAMES, 1)]
        own = f"127.0.0.1 localhost {os.uname().nodename}"
        (self.home / "hosts").write_text("\n".join([own, *addresses, ""]))
        (self.home / "remote-shell").write_text(REMOTE_SHELL)
        (self.home / "remote-shell").chmod(0o700)
        self.holder = subprocess.Popen(
            [*NAMESPACES, "sh", "-c", NETWORK], cwd=self.home, env=self.env, stdin=subprocess.PIPE
        )
        wait_for(lambda: (self.home / "started").exists() or self.holder.poll() is not None)
        assert self.holder.poll() is None
        spaces = f"/proc/{self.holder.pid}/ns"
        self.inside = [
            "nsenter",
            f"--net={spaces}/net",
            f"--mount={spaces}/mnt",
            f"--pid={spaces}/pid_for_children",
        ]
        return self

    def __exit__(self, *_):
        self.holder.communicate()

    def command(self, *words, hosts=NAMES, **options):
        launcher = ["mpirun", "--bind-to", "none", "--host", ",".join(hosts)]
        return [*self.inside, *launcher, *super().command(*words, **options)]

    def shell(self, line):
        subprocess.run([*self.inside, "sh", "-ec", line], env=self.env, check=True)
