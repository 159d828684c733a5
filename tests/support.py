"""Helpers that several test modules share."""

import importlib
import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


def require(module):
    """Import an optional library. Its absence skips the test for users and fails in CI."""
    if os.environ.get("CI"):
        return importlib.import_module(module)
    return pytest.importorskip(module)


def shared_data(*parts):
    """A public file with known answers, read in place."""
    path = REPOSITORY.parent.joinpath("shared", "data", *parts)
    if not path.exists():
        pytest.skip(f"the public data file {'/'.join(parts)} is not beside this checkout")
    return path
