"""Reads the record of compiles, as `shapewise why --json` gives it."""

import json
import subprocess

from harness import SHAPEWISE

from shapewise import _process


def why(*flags):
    """The record of the job in the environment, once this process has ended its part."""
    _process._finish()
    done = subprocess.run([SHAPEWISE, "why", "--json", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def recompiles(record):
    """The causes but for first compiles."""
    return [cause for cause in record["causes"] if cause["kind"] != "first"]
