"""launcher=ssh: one connection to each host, which lasts as long as the run."""

import re
import socket
from pathlib import Path

from launchers import preview, shell
from launchers.base import Launcher, Summary
from launchers.control.supervisor import Supervisor
from launchers.control.transport import NodeCommand
from launchers.job import Job
from launchers.node.environment import ADDRESS_VARIABLES, PATH_LISTS
from trainers.config.errors import ConfigError

_HOST = re.compile(r"(?P<target>(?:\w[\w.@-]*@)?\w[\w.-]*)(?::(?P<port>\d{1,5}))?", re.ASCII)
# Nobody can answer a prompt, and a dead host must be noticed. Host keys are left to the user's ssh config.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=8", "ServerAliveInterval=15", "RequestTTY=no", "RemoteCommand=none")
# What describes this machine, this login or this shell, and would be wrong on another host.
_OWN_VARIABLES = re.compile(
    r"(SSH_|XDG_(RUNTIME|SESSION)|BASH|DBUS_|LC_|SLURM|TMUX|KRB5|SUDO_|TERM).*|.*_VISIBLE_DEVICES|_|HOME|USER|LOGNAME"
    r"|HOST|HOSTNAME|SHELL|SHELLOPTS|SHLVL|PWD|OLDPWD|DISPLAY|TMPDIR|MAIL|E?UID|PPID|ENV|IFS|PS\d|COLUMNS|LINES"
)
# What names this machine to others. Of the hosts, only this machine itself gets it.
_HOST_VARIABLES = re.compile(
    "|".join(
        [*ADDRESS_VARIABLES, r"NCCL_HOSTID|(MY_)?(HOST|NODE|POD|LOCAL)_(IP|ADDR|NAME)|NODE_RANK|GPU_DEVICE_ORDINAL"]
    )
)


class Ssh(Launcher):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.config.launcher
        # A site's file may hold one of the two, and the command line the other.
        use_file = settings.hostfile and not (settings.hosts and "launcher.hostfile" not in job.given)
        if {"launcher.hosts", "launcher.hostfile"} <= set(job.given):
            raise ConfigError("launcher.hosts and launcher.hostfile both name the hosts. Give one of them.")
        self._hosts = self._read(Path(str(settings.hostfile)).expanduser()) if use_file else settings.hosts
        if not self._hosts:
            raise ConfigError("launcher=ssh needs hosts: 'launcher.hosts=[node1,node2]', or launcher.hostfile=FILE.")
        self.nodes = len(self._hosts)
        for host in self._hosts:
            if not _HOST.fullmatch(host):
                raise ConfigError(f"{host!r} is not a host. Write each as [user@]host[:port], or as an ssh alias.")
            if self._hosts.count(host) > 1 and job.config.hw.vendor != "cpu":
                raise ConfigError(f"{host} is listed twice, and its workers would share devices. Name it once.")
        for key, name in (("identity", settings.identity), ("ssh_config", settings.ssh_config)):
            if name and not job.config.dry_run and not Path(name).expanduser().exists():
                raise ConfigError(f"launcher.{key}={name} does not exist.")

    def preview(self) -> dict[str, str]:
        return {
            "Connections": "\n".join(shell.join(self._command(host)) for host in self._hosts),
            "Sent to each on its standard input, after this shell's environment": shell.node_script(self.job, "<node>"),
            **preview.on_each_node(self.job, len(self._hosts)),
        }

    def run(self) -> Summary:
        exports = _exports(self.job.environment())
        routes = [
            NodeCommand(
                self._command(host), shell.node_script(self.job, str(index), exports), range(index, index + 1), host
            )
            for index, host in enumerate(self._hosts)
        ]
        return Supervisor(self.job, routes, self.say, is_remote=True).run()

    def _command(self, host: str) -> list[str]:
        settings, match = self.job.config.launcher, _HOST.fullmatch(host)
        assert match
        flags = {
            "-F": settings.ssh_config and Path(settings.ssh_config).expanduser(),
            "-i": settings.identity and Path(settings.identity).expanduser(),
            "-p": match["port"] or settings.ssh_port,
        }
        return [
            "ssh",
            *(word for flag, value in flags.items() if value for word in (flag, str(value))),
            *(word for option in (*settings.options, *_OPTIONS) for word in ("-o", option)),  # the first value wins
            *("--", match["target"], *shell.BASH),
        ]

    def _read(self, path: Path) -> list[str]:
        """The form of MPI and DeepSpeed. `slots` is the number of devices on each host."""
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise ConfigError(f"Cannot read launcher.hostfile={path}: {cause}.") from None
        hosts, hw = [], self.job.config.hw
        for number, line in enumerate(lines, 1):
            if not (text := line.partition("#")[0].strip()):
                continue
            if not (match := re.fullmatch(r"(\S+)(?:\s+slots\s*=\s*([1-9]\d*))?", text)):
                raise ConfigError(f"{path}, line {number} is not `host` or `host slots=N`.")
            hosts.append(match[1])
            hw.devices = hw.devices or (int(match[2]) if match[2] else None)
            if match[2] and int(match[2]) != hw.devices:
                raise ConfigError(f"{path}, line {number} has slots={match[2]}, and hw.devices is {hw.devices}.")
        return hosts


def _exports(env: dict[str, str]) -> list[str]:
    """Return the shell lines that give a host this shell's variables."""
    for_all: dict[str, str] = {}
    for_this_machine: dict[str, str] = {}
    for name, value in env.items():
        if _HOST_VARIABLES.fullmatch(name):
            for_this_machine[name] = value
        elif name.isascii() and name.isidentifier() and not _OWN_VARIABLES.fullmatch(name):
            for_all[name] = value
    is_this_machine = f'[ "$(uname -n)" = {shell.quote(socket.gethostname())} ]'
    guarded = [f"{is_this_machine} && {line}" for line in shell.exports(for_this_machine)]
    return [*guarded, *shell.exports(for_all, PATH_LISTS)]
