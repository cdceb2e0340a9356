"""Each kernel family is compared with a float64 reference before its first use on a GPU."""

from .verdicts import CHECKS, CheckResult, get_failure, run_check

__all__ = ["CHECKS", "CheckResult", "get_failure", "run_check"]
