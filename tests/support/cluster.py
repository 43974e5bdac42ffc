"""A login node and two compute nodes, with real sshd and Slurm, in namespaces that reach nothing else.

Each machine is the first process of a PID namespace, and ends, with all that it started, when its input closes.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.support import runs

ADDRESSES = {"login": "10.99.0.1", "node1": "10.99.0.2", "node2": "10.99.0.3"}
NODES = ("node1", "node2")
SSH_PORT = 2222
PROGRAMS = ("ip", "unshare", "nsenter", "sshd", "ssh", "munged", "slurmctld", "slurmd", "sbatch")

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=login({login})
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=10
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=node1 NodeAddr={node1} CPUs=2 RealMemory=8000
NodeName=node2 NodeAddr={node2} CPUs=2 RealMemory=8000
PartitionName=main Nodes=node[1-2] Default=YES State=UP
"""
SSHD_CONF = """\
Port {port}
HostKey {root}/host_key
AuthorizedKeysFile {root}/key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
"""


def obstacle():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"{missing[0]} is not installed; .ci/run names the Debian packages"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"]).returncode:
        return "making namespaces needs root"
    return None


def require():
    """Skips the test, but not where REQUIRE_CLUSTER is set."""
    if found := obstacle():
        assert not os.environ.get("REQUIRE_CLUSTER"), found
        pytest.skip(f"no test cluster: {found}")


class Cluster:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="cluster-"))  # short, for the sockets in it
        self.private = self.root / "private"  # each machine has its own
        self.ssh = [f"launcher.ssh_config={self.root}/ssh_config", f"launcher.identity={self.root}/key"]
        self.ssh += ["launcher=ssh", f"launcher.ssh_port={SSH_PORT}", "launcher.hosts=[node1,node2]"]
        self._machines = {}

    def __enter__(self):
        try:
            self._configure()
            self._boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for machine in self._machines.values():
            machine.stdin.close()
            machine.wait(30)
        shutil.rmtree(self.root)

    def enter(self, name, cwd="/"):
        """What runs a command on a machine, when put before it."""
        target = ["nsenter", f"--target={self._pid(name)}", "--net", "--uts", "--mount", f"--wd={cwd}"]
        target += ["--pid"] * (name in NODES)  # their /proc is their own
        return [*target, "env", f"SLURM_CONF={self.root}/slurm.conf"]

    def call(self, *argv):
        return subprocess.run([*self.enter("login"), *argv], capture_output=True, text=True, check=True).stdout

    def start(self, *words, cwd, env=None, under=()):
        return runs.start(*words, cwd=cwd, env=env, under=[*self.enter("login", cwd), *under])

    def command(self, *words, cwd, env=None, under=()):
        return runs.command(*words, cwd=cwd, env=env, under=[*self.enter("login", cwd), *under])

    def private_of(self, name):
        return Path(f"/proc/{self._pid(name)}/root{self.private}")

    def python_processes(self, name):
        """Those on a machine, by their command lines."""
        found = {}
        for process in psutil.Process(self._pid(name)).children(recursive=True):
            try:
                if "python" in (line := " ".join(process.cmdline())):
                    found[process] = line
            except psutil.NoSuchProcess:
                pass
        return found

    def listening(self, name):
        """The addresses at which a machine listens, but for its own sshd and slurmd."""
        argv = [*self.enter(name), "ss", "--no-header", "--listening", "--tcp", "--numeric", "--processes"]
        lines = subprocess.check_output(argv, text=True).splitlines()
        return {line.split()[3].rpartition(":")[0] for line in lines if "sshd" not in line and "slurm" not in line}

    def is_idle(self, seconds=20):
        deadline = time.monotonic() + seconds
        while any(map(self.python_processes, NODES)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return not any(map(self.python_processes, NODES))

    def _pid(self, name):
        return psutil.Process(self._machines[name].pid).children()[0].pid

    def _configure(self):
        root = self.root
        for name in ("private", "state"):
            (root / name).mkdir()
        (root / "slurm.conf").write_text(SLURM_CONF.format(root=root, **ADDRESSES))
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        (root / "sshd_config").write_text(SSHD_CONF.format(root=root, port=SSH_PORT))
        for key in ("key", "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key], check=True)
        names = ",".join(f"[{name}]:{SSH_PORT}" for name in NODES)
        (root / "known_hosts").write_text(f"{names} {(root / 'host_key.pub').read_text()}")
        (root / "ssh_config").write_text(f"UserKnownHostsFile {root}/known_hosts\nIdentitiesOnly yes\n")
        for name in ADDRESSES:
            # As on Debian, a machine's own name is a loopback address.
            lines = [f"{'127.0.1.1' if other == name else address} {other}" for other, address in ADDRESSES.items()]
            (root / f"hosts-{name}").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))

    def _boot(self):
        root = shlex.quote(str(self.root))
        for name in ADDRESSES:
            argv = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", *["--mount-proc"] * (name in NODES)]
            env = {"PATH": os.environ["PATH"], "SLURM_CONF": f"{self.root}/slurm.conf"}
            self._machines[name] = subprocess.Popen(
                [*argv, "bash", "-e"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
            )
            mounts = f"mount --bind {root}/hosts-{name} /etc/hosts; mount -t tmpfs none {root}/private"
            self._do(name, f"hostname {name}; ip link set lo up; {mounts}; mount -t tmpfs none /run; mkdir /run/sshd")
        self._do("login", "ip link add eth0 type bridge")
        for name in NODES:
            ends = [f"to-{name}", "netns", self._pid("login"), "type", "veth", "peer", "eth0", "netns", self._pid(name)]
            subprocess.run(["ip", "link", "add", *map(str, ends)], check=True)
            self._do("login", f"ip link set to-{name} master eth0 up")
        for name, address in ADDRESSES.items():
            self._do(name, f"ip address add {address}/24 dev eth0; ip link set eth0 up")
        files = " ".join(f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "log", "seed"))
        self._do("login", f"munged --force --socket={root}/munge.socket {files} 2>/dev/null")
        self._do("login", f"slurmctld -D >{root}/slurmctld.log 2>&1 </dev/null &")
        for name in NODES:
            self._do(name, f"{shutil.which('sshd')} -f {root}/sshd_config")
            self._do(name, f"slurmd -D >{root}/slurmd-{name}.log 2>&1 </dev/null &")
        deadline = time.monotonic() + 60
        while self.call("sinfo", "--noheader", "--format=%D %T").strip() != "2 idle":
            assert time.monotonic() < deadline, [path.read_text() for path in self.root.glob("slurm*.log")]
            time.sleep(0.2)

    def _do(self, name, line):
        machine = self._machines[name]
        print(f"{line}\necho done", file=machine.stdin, flush=True)
        assert machine.stdout.readline() == "done\n", f"{name} could not run: {line}"
