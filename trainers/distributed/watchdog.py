"""Tells the node of progress. Ends a rank that has stopped making any, and says where it stands."""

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

FRAMES = 8
DEFERENCE_SECONDS = 2  # for the hung rank to speak first, since the first failure ends all others


def start_progress_relay(coordinator: StoreCoordinator, mailbox: Mailbox) -> None:
    """Pass on the progress of all ranks, since only the first one writes while the others wait for a save."""

    def keep_showing() -> None:
        shown = 0
        with contextlib.suppress(DistError, OSError):  # The store and the mailbox end with the run.
            while True:
                beats = coordinator.heartbeat_count()
                if beats != shown:
                    mailbox.note_progress()
                    shown = beats
                time.sleep(1)

    threading.Thread(target=keep_showing, daemon=True).start()


def start_watchdog(coordinator: StoreCoordinator, fail: Callable[[Failure], object]) -> None:
    def keep_watch() -> None:
        while (silence := coordinator.seconds_since_progress()) <= coordinator.timeout:
            time.sleep(min(1.0, coordinator.timeout / 10))
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        message = (
            f"Rank {coordinator.rank} has made no progress for {silence:.0f} s. If it is slow and not hung, raise "
            f"hw.timeout_minutes. It stands at:\n{''.join(traceback.format_list(stack[-FRAMES:])).rstrip()}"
        )
        # Those that a hung rank holds up in a collective stand still too: inside torch, or all at the same place.
        place = str([(frame.filename, frame.lineno) for frame in stack])
        counts = Counter(coordinator.exchange_notes("stuck", place).values())
        is_inside = any("torch/distributed/" in f.filename or "work.wait()" in (f.line or "") for f in stack[-2:])
        is_held_up = is_inside or counts[place] > min(counts.values())
        time.sleep(DEFERENCE_SECONDS * is_held_up)
        fail(Failure(message, 1, time.time() - coordinator.seconds_since_progress(), is_crash=True, is_echo=is_held_up))

    coordinator.heartbeat()
    threading.Thread(target=keep_watch, daemon=True).start()
