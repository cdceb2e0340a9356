"""`python -m gpucluster.accel` runs a program as `python` does."""

import multiprocessing

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.cpu_only

ENVIRONMENT_PROGRAM = """\
import atexit, pickle, sys
import __main__
class UserClass: pass
print(sys.argv, sys.path[:2], __name__, __file__, __package__, sorted(globals()))
atexit.register(lambda: print(__main__.UserClass is type(pickle.loads(pickle.dumps(UserClass())))))
if "sklearn.cluster" in sys.modules:
    print(sys.modules["sklearn.cluster"].KMeans.__module__)
"""


def run_plain_and_patched(directory, *arguments):
    runs = (
        run_python(*prefix, *arguments, cwd=directory)
        for prefix in ([], ["-m", "gpucluster.accel"])
    )
    return [(result.returncode, result.stdout, result.stderr) for result in runs]


@pytest.mark.parametrize(
    "target, final_code",
    [
        (["tool/__main__.py"], "def fail(): 1 / 0\nfail()"),
        (["-m", "tool"], "raise KeyboardInterrupt"),
        (["tool"], "sys.exit(7)"),
    ],
)
def test_program_environment_and_exit_match_python(tmp_path, target, final_code):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "__main__.py").write_text(ENVIRONMENT_PROGRAM + final_code)
    (exit_code, stdout, stderr), actual = run_plain_and_patched(
        tmp_path, *target, "-h", "two words", "-m"
    )
    assert exit_code
    assert actual == (
        exit_code,
        stdout.replace("\nTrue", "\ngpucluster.cluster._kmeans\nTrue"),
        stderr,
    )


def test_syntax_error_output_matches_python(tmp_path):
    (tmp_path / "script.py").write_text("print(1)\n1 +* 2\n")
    plain, patched = run_plain_and_patched(tmp_path, "script.py")
    assert patched == plain


@pytest.mark.parametrize(
    "arguments, message",
    [([], "name a script"), (["-m"], "name a script"), (["-u"], "unknown"), (["no.py"], "no.py")],
)
def test_invalid_usage_exits_with_status_2(tmp_path, arguments, message):
    result = run_python("-m", "gpucluster.accel", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_multiprocessing_workers_are_patched_before_importing_script(tmp_path):
    methods = [method for method in multiprocessing.get_all_start_methods() if method != "fork"]
    (tmp_path / "script.py").write_text(f"""
import multiprocessing
from sklearn.cluster import KMeans

class LibraryName(str): pass

def get_library_name():
    return LibraryName(KMeans.__module__.split(".")[0])

if __name__ == "__main__":
    for method in {methods}:
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply_async(get_library_name).get(300))
""")
    result = run_python("-m", "gpucluster.accel", "script.py", cwd=tmp_path)
    assert result.stdout.split() == ["gpucluster"] * len(methods), result.stderr
