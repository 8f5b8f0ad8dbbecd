"""The entry point. It installs signal handlers before importing the rest of the package."""

import _thread
import atexit
import gc
import os
import signal
import sys
import time
import warnings

_INTERRUPTED_STATUS = 130
_received_signals: list[int] = []
_exit_statuses: list[int] = []


def main() -> None:
    _set_signal_handler(_exit_interrupted)
    atexit.register(_exit_without_teardown)
    gc.set_threshold(20_000)  # Imports allocate many objects but create no garbage.
    from emocnn.cli import app

    sys.unraisablehook = _handle_unraisable
    try:
        _set_signal_handler(_raise_interrupt)
        app.main()
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            _exit_statuses.append(error.code)
        # An interrupted import can raise any exception in place of KeyboardInterrupt.
        if not _received_signals:
            raise
        sys.exit(_INTERRUPTED_STATUS)
    finally:
        _set_signal_handler(_exit_interrupted)


def _set_signal_handler(handler: signal._HANDLER) -> None:
    # SIGTERM acts like SIGINT: the best checkpoint is saved and temporary files are removed.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, handler)


def _exit_interrupted(*_: object) -> None:
    """Exit immediately. Before and after the command, no cleanup is needed."""
    os._exit(_INTERRUPTED_STATUS)


def _exit_without_teardown() -> None:
    """Exit from the last atexit handler, so that Python cannot re-raise a handled signal."""
    _set_signal_handler(signal.SIG_IGN)
    if _received_signals:
        _exit_interrupted()
    if _exit_statuses:  # Interpreter teardown takes a sixth of a short command's run time.
        os._exit(_exit_statuses[0])


def _raise_interrupt(signal_number: int, _: object) -> None:
    _received_signals.append(signal_number)
    warnings.filterwarnings("ignore", module="joblib")  # joblib warns about cancelled tasks.
    raise KeyboardInterrupt


def _handle_unraisable(event: sys.UnraisableHookArgs) -> None:
    """Resend a KeyboardInterrupt raised in a finalizer, which Python would print and discard."""
    if event.exc_type is KeyboardInterrupt:
        _thread.start_new_thread(_resend_interrupt, ())
    else:
        sys.__unraisablehook__(event)


def _resend_interrupt() -> None:
    time.sleep(0.01)
    _thread.interrupt_main(signal.Signals(_received_signals[-1]))


if __name__ == "__main__":
    main()
