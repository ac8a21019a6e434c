"""What the tests of `shapewise.autotune` share. Sleeping makes the winners certain."""

import dataclasses
import time

import pytest

BLOCKS = [{"block": 8}, {"block": 16}, {"block": 32}]


@pytest.fixture(autouse=True)
def quick(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("SHAPEWISE_JOB", tmp_path.name)
    monkeypatch.setenv("SHAPEWISE_AUTOTUNE_WARMUP", "0")


def dawdle(unless):
    if not unless:
        time.sleep(0.003)


@dataclasses.dataclass
class State:
    weights: object
