"""Sixteen writers, with compactions and `kill -9` among them, lose no fact that was flushed."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from facts import known
from harness import SHAPEWISE

from shapewise import Session

WRITERS, KILLS = 16, 40
WRITER = """
import os, sys, time
from facts import learn
from shapewise import Session

session, ledger = Session("job"), os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
for step in range(2000):
    name = f"{os.getpid()}.{step}"
    learn(session, name)
    session.flush()
    os.write(ledger, f"{name}\\n".encode())
    if step % 5 == 4:
        session.finish()
    time.sleep(0.05)
"""


@pytest.mark.parametrize("store", ["folder", "redis"])
def test_no_flushed_fact_is_lost_or_missed(store, start_redis, monkeypatch, tmp_path):
    monkeypatch.setenv("SHAPEWISE_REDIS_TIMEOUT", "60s")
    if store == "redis":
        monkeypatch.setenv("SHAPEWISE_REDIS_URL", start_redis().url)
        monkeypatch.setenv("TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO", "0")
    (ledger := tmp_path / "ledger").touch()
    commands = [[sys.executable, "-c", WRITER, ledger]] * WRITERS
    commands += [[SHAPEWISE, "merge", "--job", "job"]] * 2

    def start(command):
        return subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL)

    def check_a_reader():
        flushed = set(ledger.read_text().split("\n")[:-1])
        reader = Session("job")
        assert not flushed - known(reader) and reader.take_warnings() == []
        return len(flushed)

    rng, processes = random.Random(1), [start(command) for command in commands]
    try:
        kills, deadline = 0, time.monotonic() + 120
        while check_a_reader() < 1000 or kills < KILLS:
            assert time.monotonic() < deadline
            victim = rng.randrange(len(commands))
            for index, process in enumerate(processes):
                if index == victim or process.poll() is not None:
                    assert index >= WRITERS or process.poll() is None, "a writer failed"
                    process.kill()
                    process.wait()
                    processes[index] = start(commands[index])
            kills += 1
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert check_a_reader() >= 1000
