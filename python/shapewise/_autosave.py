"""Saves traffic now and then, so that a server that is killed loses only the last of it."""

import os
import threading
import time

from . import _process
from ._native import Session, restart_traffic, save_traffic

_FIRST_WAIT_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 120.0

_session: Session | None = None
_saver_process: int | None = None


def keep_saving(session: Session) -> None:
    """Starts this process's saver for the shared session, unless it is running."""
    global _session, _saver_process
    _session = session
    if _saver_process != os.getpid():
        _saver_process = os.getpid()
        threading.Thread(target=_save, args=(session,), name="shapewise", daemon=True).start()


def _save(session: Session) -> None:
    wait = _FIRST_WAIT_SECONDS
    while True:
        time.sleep(wait)
        with _process.saving():
            save_traffic(session)
        wait = min(2 * wait, _LONGEST_WAIT_SECONDS)


def _leave_counts_to_parent() -> None:
    if _session is not None:
        restart_traffic(_session)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_counts_to_parent)
