"""Two threads of each worker: one relays progress to the node's agent, and one ends a rank that makes none."""

import contextlib
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable

from torch.distributed import DistError

from trainers.distributed.coordinator import StoreCoordinator
from trainers.run.handoff import Failure, Mailbox

SHOWN_FRAMES = 8
BLOCKED_DELAY_SECONDS = 2  # For the hung rank to report first, since the first failure ends all ranks.


def start_progress_relay(coordinator: StoreCoordinator, mailbox: Mailbox) -> None:
    """Tell the node's agent of any rank's progress, since rank 0 alone writes while the others wait for a save."""

    def relay() -> None:
        relayed = 0
        with contextlib.suppress(DistError, OSError):  # The store and the mailbox end with the run.
            while True:
                heartbeats = coordinator.heartbeat_count()
                if heartbeats != relayed:
                    mailbox.note_progress()
                    relayed = heartbeats
                time.sleep(1)

    threading.Thread(target=relay, daemon=True).start()


def start_watchdog(coordinator: StoreCoordinator, fail: Callable[[Failure], object]) -> None:
    """Call `fail`, with the main thread's stack in the message, once this rank has made no progress for its timeout."""

    def watch() -> None:
        while coordinator.seconds_since_progress() <= coordinator.timeout:
            time.sleep(min(1.0, coordinator.timeout / 10))
        fail(_hang_failure(coordinator))

    coordinator.heartbeat()
    threading.Thread(target=watch, daemon=True).start()


def _hang_failure(coordinator: StoreCoordinator) -> Failure:
    seconds = coordinator.seconds_since_progress()
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    frames = "".join(traceback.format_list(stack[-SHOWN_FRAMES:])).rstrip()
    message = (
        f"Rank {coordinator.rank} has made no progress for {seconds:.0f} s. If it is slow and not hung, raise "
        f"hw.timeout_minutes. It stands at:\n{frames}"
    )
    is_blocked = _is_blocked_by_another_rank(coordinator, stack)
    if is_blocked:
        time.sleep(BLOCKED_DELAY_SECONDS)
    hung_at = time.time() - coordinator.seconds_since_progress()
    return Failure(message, exit_status=1, time=hung_at, is_crash=True, is_secondary=is_blocked)


def _is_blocked_by_another_rank(coordinator: StoreCoordinator, stack: traceback.StackSummary) -> bool:
    """Return whether this rank only waits for a hung one: inside a collective, or at the same line as most others."""
    location = str([(frame.filename, frame.lineno) for frame in stack])
    ranks_at = Counter(coordinator.exchange_notes("stuck", location).values())
    if ranks_at[location] > min(ranks_at.values()):
        return True
    return any("torch/distributed/" in frame.filename or "work.wait()" in (frame.line or "") for frame in stack[-2:])
