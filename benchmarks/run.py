"""Time gpucluster against its baselines on the CPU. See docs/benchmarks.md."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

if not __package__:  # run as a script, from a checkout that is not installed
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.cpu import table
from benchmarks.harness.model import Suite
from benchmarks.harness.report import make_tables, print_report
from benchmarks.harness.runner import Runner
from benchmarks.harness.storage import describe_environment, parse_json_path, save_tables
from benchmarks.standalone import large, startup

SUITES = [*table.SUITES, *startup.SUITES, *large.SUITES]


def main(arguments: Sequence[str] | None = None, suites: Sequence[Suite] = SUITES) -> int:
    """Return 1 if gpucluster raised or gave invalid output. A missed target is only reported."""
    names = [suite.name for suite in suites]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", choices=names, default=names)
    parser.add_argument("--match", default="", help="run only cases whose name contains this")
    parser.add_argument("--data", type=Path, help="a directory with inputs.DATASET_FILES")
    parser.add_argument("--toy", action="store_true", help="a smoke test on tiny inputs")
    parser.add_argument("--saved", type=Path, help="a directory that caches the baselines' results")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds to repeat a call for")
    parser.add_argument("--json", type=parse_json_path, help="a file to store the tables in")
    options = parser.parse_args(arguments)
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a directory")

    has_failed = False
    environment = describe_environment(options.toy) if options.json else {}
    with Runner(options.saved and options.saved / "baselines.json", options.data) as runner:
        for suite in suites:
            cases = [case for case in suite.cases if options.match in str(case)]
            if suite.name not in options.family or not cases:
                continue
            suite = replace(suite, cases=cases)
            for rows in print_report(suite, runner.run_suite(suite, options.budget, options.toy)):
                has_failed |= bool(rows[-1].results[0].error)
                if options.json:  # after each row, so that an interrupted run keeps its results
                    save_tables(options.json, environment, make_tables(suite, rows))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
