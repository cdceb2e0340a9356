"""The `gpucluster` command."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .parser import parse_arguments
from .terminal import print_diagnostic


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print_diagnostic("warning", message)


@contextmanager
def _handle_termination() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM, so that temporary files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, MemoryError):
        return str(error) or "out of memory."
    is_expected = isinstance(error, ValueError | OSError | RuntimeError)
    if is_expected:
        return str(error)
    return (
        f"internal error ({type(error).__name__}: {str(error)[:300]}). python -X dev -m gpucluster "
        "shows the traceback."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        # Running as the entry point. Garbage collection during the imports and at exit would
        # take a quarter of a small job's time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover a column name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _handle_termination():
            warnings.showwarning = _show_warning
            options = parse_arguments(arguments)
            options.run_command(options)
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        # DuckDB converts `KeyboardInterrupt` into its own exception type.
        if isinstance(error, KeyboardInterrupt) or str(error) == "Query interrupted":
            print("gpucluster: interrupted", file=sys.stderr)
            return 130
        if sys.flags.dev_mode:
            raise
        print_diagnostic("error", _format_error(error))
        return 1
    return 0
