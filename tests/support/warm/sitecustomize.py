"""Python runs this as it starts. If it was started as torchrun or as a worker, a server's fork takes its place."""

import gc
import os
import sys

MODULES = ("trainers.distributed.torchrun", "trainers.worker", "tests.support.ranks")


def module_argv():
    """Return the words after `python -m` or `python -u -m`, or an empty list if Python was started in another way."""
    words = sys.orig_argv[1:]
    if words[:1] == ["-u"]:
        words = words[1:]
    return words[1:] if words[:1] == ["-m"] else []


def hand_over(argv):
    """Have the server run `argv`, and end as its fork does. Return only if this process must run it itself."""
    import json
    import resource
    import signal
    import socket

    from trainers.run.signals import ABORT, die_with_parent

    machine = os.readlink("/proc/self/ns/uts")  # noqa: PTH115
    parity = int(os.environ.get("LOCAL_RANK", 0)) % 2
    server = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        server.connect(f"{os.environ['WARM_SOCKETS']}/{machine}-{parity}")
    except FileNotFoundError:
        return
    request = {
        "argv": argv,
        "env": dict(os.environ),
        "cwd": os.getcwd(),  # noqa: PTH109
        "path": sys.path,
        "cores": sorted(os.sched_getaffinity(0)),
        "limits": [(kind, resource.getrlimit(kind)) for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)],
    }
    # The fork may be at work, and be sent a signal, before this process is ready to pass that on.
    passed_on = (signal.SIGINT, signal.SIGTERM, ABORT)
    signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
    socket.send_fds(server, [b"\n"], [0, 1, 2])
    server.sendall(json.dumps(request).encode() + b"\n")
    if "RANK" in os.environ:
        die_with_parent()
    answers = server.makefile()
    has_started = answers.readline() == "started\n"
    for number in passed_on if has_started else ():
        signal.signal(number, lambda received, _: server.sendall(b"%d\n" % received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    if not has_started:
        return

    status = int(answers.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


gc.set_threshold(20_000)  # Most of these processes do little but import, and would collect after every 700 objects.
argv = module_argv()
if os.environ.get("WARM_SOCKETS") and argv and argv[0] in MODULES:
    hand_over(argv)
