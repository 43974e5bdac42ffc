"""The process of one part. Its arguments are the function, that function's argument, a folder, and the settings."""

import dataclasses
import faulthandler
import json
import logging
import pkgutil
import sys
import traceback
from pathlib import Path

from trainers.acceptance.outcome import FAILED, PASSED, Machine, Outcome, log_file, outcome_file
from trainers.config.errors import RunError, brief
from trainers.run.handoff import Mailbox
from trainers.run.run_files import write_atomically

# From the notices that a run gives when it falls back to something slower.
FALLBACKS = ("uses portable kernels", "without graphs", "without tapes", "takes the plain path")


def main(function: str, argument: str, folder: Path, user_arguments: list[str]) -> None:
    """Call the part's function, and leave its outcome in the folder however it ends."""
    faulthandler.enable()
    logging.getLogger("trainers").addHandler(logging.StreamHandler())
    config, _ = Mailbox(folder.parent).read_job()
    arguments = [argument] if argument else []
    try:
        check = pkgutil.resolve_name(f"trainers.acceptance.{function}")
        outcome = check(Machine(config, user_arguments, folder), *arguments)
    except RunError as error:
        outcome = Outcome(FAILED, str(error))
    except Exception as error:  # A driver or a vendor's library can fail in any way.
        traceback.print_exc()
        outcome = Outcome(FAILED, brief(error))
    outcome = without_fallbacks(outcome, folder)
    write_atomically(outcome_file(folder), json.dumps(dataclasses.asdict(outcome)))


def without_fallbacks(outcome: Outcome, folder: Path) -> Outcome:
    """Fail a part in whose log, or in whose ranks' logs, there is a notice of a fallback. Its figures stay."""
    logs = [log_file(folder), *sorted(folder.rglob("rank-*.log"))]
    notices = []
    for log in logs:
        for line in log.read_text(errors="replace").splitlines():
            if any(phrase in line for phrase in FALLBACKS):
                notices.append(line)
    if outcome.status != PASSED or not notices:
        return outcome
    return Outcome(FAILED, f"{notices[-1]} {outcome.summary}", outcome.figures)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
