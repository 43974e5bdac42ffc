"""`python -m trainers`, and the `trainers` script."""

import gc
import signal
import sys

from trainers.config.errors import RunError


def main() -> None:
    try:
        _run(sys.argv[1:])
    except ModuleNotFoundError as error:
        sys.exit(f"error: {sys.executable} lacks {error.name}. Run `source .venv/bin/activate`, or `pip install .`.")
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted. {interrupt}".strip(), file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _run(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        from trainers.config.loading.usage import usage

        print(usage(argv))
        return
    if sys.platform != "linux":
        sys.exit("error: hydra-trainers needs Linux. On Windows use WSL, and on a Mac a Linux container.")
    from trainers.run.signals import interrupt_once_on  # Other systems lack its signals.

    interrupt_once_on(signal.SIGTERM)
    gc.set_threshold(50_000)  # Starting makes many objects and little garbage. By default it looks after every 700.
    from trainers.cli import run  # Hydra is slow to import, and --help does without it.

    run(argv)


if __name__ == "__main__":
    main()
