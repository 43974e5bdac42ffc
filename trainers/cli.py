"""The command. Each of its forms imports only what it needs, so that a mistake is answered within a second."""

import re
from pathlib import Path

from trainers import launch
from trainers.config.errors import ConfigError
from trainers.config.loading.arguments import Arguments

_FOR_HYDRA = re.compile(r"^[+~]*hydra[./=]|\$\{hydra:")  # An override that sets or reads one of Hydra's own keys.


def run(argv: list[str]) -> None:
    """Run a command line. A mistake or a failure raises RunError."""
    if argv[:1] == ["report"]:
        _report(argv[1:])
        return
    typed = launch.parse(argv)
    with launch.explaining_errors(typed) as secrets:
        if typed.run:
            from trainers import reopen

            with reopen.job_of(typed) as job:
                launch.run_job(job)
        elif _is_plain(typed):
            launch.run_job(launch.compose_job(typed))
        else:
            from trainers import hydra_app

            hydra_app.run(typed, secrets)


def _is_plain(typed: Arguments) -> bool:
    """Return whether Hydra need only compose the config. As an application it would compose it twice."""
    return not (typed.flags or typed.is_acceptance or any(map(_FOR_HYDRA.search, typed.overrides)))


def _report(words: list[str]) -> None:
    """`report RUN... [to=FILE]` only reads folders, so it is no job and has no config."""
    from trainers.reporting.comparison import write_report

    runs = []
    to = None
    for word in words:
        key, equals, value = word.removeprefix("--").partition("=")
        if Path(word).is_dir() or not (equals or word.startswith("-")):
            runs.append(Path(word))
        elif key == "to" and value and not to:
            to = Path(value)
        else:
            raise ConfigError(f"`report` takes the folders of runs and one to=FILE, and cannot read `{key}`.")
    print(f"The report is in {write_report(runs, to)}")
