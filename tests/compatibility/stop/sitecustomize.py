"""Has the rank that saves the checkpoint in STOP_AT send itself SIGTERM, so that a run stops at a known step."""

import os
import signal
import sys


def stop_there(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(os.environ["STOP_AT"]):
        os.kill(os.getpid(), signal.SIGTERM)


if "STOP_AT" in os.environ:
    sys.addaudithook(stop_there)
