"""Skips for missing tools. They are failures in CI."""

import os
import shutil
import sys

import pytest


def skip_outside_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI may not skip this test: {reason}")
    pytest.skip(reason)


def require_emulator():
    if sys.platform != "linux" or not shutil.which("g++"):
        skip_outside_ci("the CUDA emulator needs g++ on Linux")
