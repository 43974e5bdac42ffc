"""launcher=ssh: one connection to each host, which lasts as long as the run."""

import re
import socket
from pathlib import Path

import webencodings

from launchers import preview, shell
from launchers.base import Launcher, Summary
from launchers.control.supervisor import Supervisor
from launchers.control.transport import NodeCommand
from launchers.job import Job
from launchers.node.environment import ADDRESS_VARIABLES, PATH_LISTS
from trainers.config.errors import ConfigError
from trainers.config.schema import HardwareConfig

_HOST = re.compile(r"(?P<target>(?:\w[\w.@-]*@)?\w[\w.-]*)(?::(?P<port>\d{1,5}))?", re.ASCII)
_HOSTFILE_LINE = re.compile(r"(?P<host>\S+)(?:\s+slots\s*=\s*(?P<slots>[1-9]\d*))?")
# Nobody can answer a prompt, and a dead host must be noticed. Host keys are left to the user's ssh config.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=8", "ServerAliveInterval=15", "RequestTTY=no", "RemoteCommand=none")
# These describe this machine, this login or this shell, and would be wrong on another host.
_UNSENT_VARIABLES = re.compile(
    r"(SSH_|XDG_(RUNTIME|SESSION)|BASH|DBUS_|LC_|SLURM|TMUX|KRB5|SUDO_|TERM).*|.*_VISIBLE_DEVICES|_|HOME|USER|LOGNAME"
    r"|HOST|HOSTNAME|SHELL|SHELLOPTS|SHLVL|PWD|OLDPWD|DISPLAY|TMPDIR|MAIL|E?UID|PPID|ENV|IFS|PS\d|COLUMNS|LINES"
)
# These name this machine to others. Of the hosts, only this machine itself gets them.
_IDENTITY_VARIABLES = re.compile(
    "|".join(ADDRESS_VARIABLES)
    + r"|NCCL_HOSTID|(MY_)?(HOST|NODE|POD|LOCAL)_(IP|ADDR|NAME)|NODE_RANK|GPU_DEVICE_ORDINAL"
)


class Ssh(Launcher):
    """Runs a job on the hosts of launcher.hosts or launcher.hostfile. The first has rank 0."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._hosts = _hosts_of(job)
        self.nodes = len(self._hosts)
        for host in self._hosts:
            if not _HOST.fullmatch(host):
                raise ConfigError(f"{host!r} is not a host. Write each as [user@]host[:port], or as an ssh alias.")
            if self._hosts.count(host) > 1 and job.config.hw.vendor != "cpu":
                raise ConfigError(f"{host} is listed twice, and its workers would share devices. Name it once.")
        settings = job.config.launcher
        for key, path in (("identity", settings.identity), ("ssh_config", settings.ssh_config)):
            if path and not job.config.dry_run and not Path(path).expanduser().exists():
                raise ConfigError(f"launcher.{key}={path} does not exist.")

    def preview(self) -> dict[str, str]:
        return {
            "Connections": "\n".join(shell.join(self._bash_on(host)) for host in self._hosts),
            "Sent to each on its standard input, after this shell's environment": shell.node_script(self.job, "<node>"),
            **preview.on_each_node(self.job, len(self._hosts)),
        }

    def run(self) -> Summary:
        exports = _exports(self.job.environment())
        commands = []
        for index, host in enumerate(self._hosts):
            script = shell.node_script(self.job, str(index), before=exports)
            commands.append(NodeCommand(self._bash_on(host), script, range(index, index + 1), host))
        return Supervisor(self.job, commands, self.say, is_remote=True).run()

    def connection(self, host: str) -> list[str]:
        """Return the words that run a program on the host when put before it. A subclass may use another than ssh."""
        settings = self.job.config.launcher
        match = _HOST.fullmatch(host)
        assert match
        port = match["port"] or settings.ssh_port
        argv = ["ssh"]
        if settings.ssh_config:
            argv += ["-F", str(Path(settings.ssh_config).expanduser())]
        if settings.identity:
            argv += ["-i", str(Path(settings.identity).expanduser())]
        if port:
            argv += ["-p", str(port)]
        for option in (*settings.options, *_OPTIONS):  # ssh takes the first value that it is given.
            argv += ["-o", option]
        return [*argv, "--", match["target"]]

    def _bash_on(self, host: str) -> list[str]:
        return [*self.connection(host), *shell.BASH]


def _hosts_of(job: Job) -> list[str]:
    """Return the hosts. A site's file may set one of the two keys, and the command line the other."""
    settings = job.config.launcher
    if {"launcher.hosts", "launcher.hostfile"} <= set(job.given):
        raise ConfigError("launcher.hosts and launcher.hostfile both name the hosts. Give one of them.")
    hosts = settings.hosts
    if settings.hostfile and (not hosts or "launcher.hostfile" in job.given):
        hosts = _read_hostfile(Path(settings.hostfile).expanduser(), job.config.hw)
    if not hosts:
        raise ConfigError("launcher=ssh needs hosts: 'launcher.hosts=[node1,node2]', or launcher.hostfile=FILE.")
    return hosts


def _read_hostfile(path: Path, hw: HardwareConfig) -> list[str]:
    """Return the hosts of a file in the form of MPI and DeepSpeed. Its `slots` set hw.devices, or must equal it."""
    try:
        content, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")  # It honours a byte-order mark.
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"Cannot read launcher.hostfile={path}: {cause}.") from None
    hosts = []
    for number, line in enumerate(content.splitlines(), 1):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        match = _HOSTFILE_LINE.fullmatch(text)
        if not match:
            raise ConfigError(f"{path}, line {number} is not `host` or `host slots=N`.")
        hosts.append(match["host"])
        if match["slots"]:
            slots = int(match["slots"])
            hw.devices = hw.devices or slots
            if slots != hw.devices:
                raise ConfigError(f"{path}, line {number} has slots={slots}, and hw.devices is {hw.devices}.")
    return hosts


def _exports(env: dict[str, str]) -> list[str]:
    """Return the shell lines that give a host this shell's variables."""
    for_all: dict[str, str] = {}
    for_this_machine: dict[str, str] = {}
    for name, value in env.items():
        if _IDENTITY_VARIABLES.fullmatch(name):
            for_this_machine[name] = value
        elif name.isascii() and name.isidentifier() and not _UNSENT_VARIABLES.fullmatch(name):
            for_all[name] = value
    is_this_machine = f'[ "$(uname -n)" = {shell.quote(socket.gethostname())} ]'
    guarded = [f"{is_this_machine} && {line}" for line in shell.exports(for_this_machine)]
    return guarded + shell.exports(for_all, prepended=PATH_LISTS)
