"""Undoes what importing hivemind does to the peer's own process."""

import logging
import os
import sys
import threading
from functools import cache
from typing import Any

import torch


@cache
def tame_hivemind() -> None:
    """Call it after the import, which would overrule it."""
    if "HIVEMIND_LOGLEVEL" not in os.environ:  # it logs a traceback whenever a peer leaves
        logging.getLogger("hivemind").setLevel(logging.CRITICAL)
    if sys.platform == "linux":  # hivemind's choice needs a manager process, which Ctrl-C kills
        torch.multiprocessing.set_sharing_strategy("file_descriptor")
    show = sys.excepthook

    def show_unless_cut_off(kind: type[BaseException], *details: Any) -> None:
        """The thread that hands tensors to a helper complains here if a signal ends the helper."""
        in_background = threading.current_thread() is not threading.main_thread()
        if not (in_background and issubclass(kind, EOFError | ConnectionError)):
            show(kind, *details)

    sys.excepthook = show_unless_cut_off
