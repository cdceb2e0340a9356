"""Fixtures of the command-line tests."""

import pytest

from tests.support.cli import HEADER, ROWS, format_csv, write_text


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The working directory, which holds shop.csv."""
    monkeypatch.chdir(tmp_path)
    write_text("shop.csv", format_csv([HEADER, *ROWS]))
    return tmp_path
