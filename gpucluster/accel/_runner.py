"""Run a program as the interpreter would, but with scikit-learn patched."""

import builtins
import io
import multiprocessing
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import NoReturn

from ._hooks import RUNNER_HOOK, check_hook
from ._patch import patch_sklearn

_USAGE = """\
usage: python -m gpucluster.accel SCRIPT [ARGUMENT ...]
       python -m gpucluster.accel -m MODULE [ARGUMENT ...]

Runs a Python program in which scikit-learn's clustering, scores and distances are gpucluster's.
GPUCLUSTER_DEVICE chooses the device: auto, cpu, cuda or cuda:N."""


def main(arguments: list[str]) -> None:
    """Run the program that `arguments` names. Not argparse: the program's options pass through."""
    first_argument = arguments[0] if arguments else ""
    if first_argument in ("-h", "--help"):
        print(_USAGE)
        return
    if not first_argument or arguments == ["-m"]:
        _exit_with_error(f"name a script or a module.\n{_USAGE}")
    if first_argument.startswith("-") and first_argument != "-m":
        _exit_with_error(
            f"unknown option {first_argument!r}. Pass interpreter options before "
            f"-m gpucluster.accel.\n{_USAGE}"
        )
    program = ModuleType("__main__")
    vars(program).update(__builtins__=builtins, __annotations__={})
    # The second name is multiprocessing's alias, under which its workers pickle the classes.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = program
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload([])  # it would import the program unpatched
    try:
        if first_argument == "-m":
            sys.argv[:] = ["-m", *arguments[2:]]
            _run_module(arguments[1], sets_argv=True)
        else:
            sys.argv[:] = arguments
            _run_path(os.path.abspath(first_argument), program)
    except SystemExit:
        raise
    except BaseException:
        _hide_runner_frames()
        raise


def _exit_with_error(message: str) -> NoReturn:
    print(f"gpucluster.accel: {message}", file=sys.stderr)
    raise SystemExit(2)


def _run_module(name: str, *, sets_argv: bool) -> None:
    check_hook(*RUNNER_HOOK)
    patch_sklearn()
    # The interpreter's own entry point. runpy's public functions restore the old __main__ when
    # the program returns, which breaks pickling in its threads and exit handlers.
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]


def _run_path(path: str, program: ModuleType) -> None:
    if not sys.flags.safe_path:
        del sys.path[0]  # the working directory, which -m inserted
    if pkgutil.get_importer(path) is not None:  # a directory or a zip file
        sys.path.insert(0, path)
        _run_module("__main__", sets_argv=False)
        return
    try:
        with io.open_code(path) as file:
            source = file.read()
    except OSError as error:
        _exit_with_error(f"cannot open {path!r}: {error.strerror}.")
    code = compile(source, path, "exec", dont_inherit=True)
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    vars(program).update(__file__=path, __cached__=None, __loader__=loader)
    patch_sklearn()
    exec(code, vars(program))


def _hide_runner_frames() -> None:
    """Trim the traceback in `sys.excepthook`, so the exit code and `-i` behave as usual."""
    original_hook = sys.excepthook

    def handle_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        sys.excepthook = original_hook
        entry = traceback
        while entry is not None:
            if entry.tb_frame.f_globals is globals():
                traceback = entry.tb_next
            entry = entry.tb_next
        original_hook(error_type, error.with_traceback(traceback), traceback)

    sys.excepthook = handle_exception
