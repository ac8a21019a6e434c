"""Stalled folders, distant servers and outages cost a job no hang and no fact."""

import fcntl
import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from facts import known, learn
from harness import SHAPEWISE, result
from servers import DistantLink, wait_until

from shapewise import CodeId, Error, FrameStateSizeEntry, Profile, Session


@pytest.fixture
def stall():
    """Makes every `open` of a file block, as on a stuck mount, until the returned call."""
    handler, leases = signal.signal(signal.SIGIO, signal.SIG_IGN), []

    def start(path):
        leases.append(os.open(path, os.O_RDWR))
        fcntl.fcntl(leases[-1], fcntl.F_SETLEASE, fcntl.F_WRLCK)
        return lambda: os.close(leases.pop())

    yield start
    for lease in leases:
        os.close(lease)
    signal.signal(signal.SIGIO, handler)


@pytest.mark.parametrize("since", ["the start", "the first save"])
def test_a_stalled_folder_is_one_warning_and_gets_the_facts_when_it_recovers(
    project, stall, monkeypatch, since
):
    learn(earlier := Session("job"), "earlier")
    earlier.finish()
    monkeypatch.setenv("SHAPEWISE_DIR_TIMEOUT", "600ms")
    if since == "the start":
        recover = stall(next(project.store.glob("*/*.shapes")))
        session = Session("job")
    else:
        session = Session("job")
        recover = stall(next(project.store.glob("*/key")))
    for number in range(200):
        learn(session, str(number))
    session.finish()
    (warning,) = session.take_warnings()
    assert "SHAPEWISE_DIR_TIMEOUT" in warning
    with pytest.raises(Error, match="did not answer in time"):
        session.flush()

    recover()
    monkeypatch.delenv("SHAPEWISE_DIR_TIMEOUT")
    wait_until(lambda: len(known(Session("job"))) == 201)


def test_an_unwritable_folder_costs_no_memory_for_each_save(project):
    project.store.write_text("a file is in the way")
    program = """
        import resource
        from shapewise import *
        session = Session("job")
        def save(numbers):
            for number in numbers:
                compile = session.compile(CodeId("f"))
                for source in "abcdefgh":
                    compile.observe(source * 1000, FrameStateSizeEntry.scalar(number))
                compile.succeeded()
            with open("/proc/self/statm") as status:
                return int(status.read().split()[1]) * resource.getpagesize()
        print(-save(range(500)) + save(range(500, 2500)))
    """
    project.write("saves.py", program)
    # The segments alone come to 16 MB.
    assert int(project.stock("saves.py").stdout) < 4_000_000


def test_a_distant_server_is_not_blamed_however_long_the_job_lives(redis_server, tmp_path):
    with DistantLink(redis_server.port, 0.06) as link:
        session = Session("job", redis=link.url)
        for number in range(6):
            learn(session, str(number))
            session.finish()
        assert session.take_warnings() == []
    assert len(known(Session("job", dir=tmp_path / "other", redis=redis_server.url))) == 6


def test_leftover_segments_take_few_round_trips_and_are_compacted(redis_server, tmp_path):
    for number in range(300):
        profile = Profile()
        profile.record(CodeId("f"), str(number), FrameStateSizeEntry.scalar(1))
        redis_server.client.hset("shapewise:profile:job::", str(number), profile.to_bytes())
    session = Session("job", redis=redis_server.url)
    assert len(known(session)) == 300
    # Two for the load, and at most as many for the compaction that follows it.
    assert redis_server.client.info("commandstats")["cmdstat_hmget"]["calls"] <= 4
    wait_until(lambda: redis_server.client.hlen("shapewise:profile:job::") == 1)


@pytest.mark.parametrize("flags", [(), ("--function", "f"), ("--source", "during")])
def test_facts_from_an_outage_arrive_though_the_job_was_forgotten_before(
    project, redis_server, tmp_path, flags
):
    def job(host, *names):
        session = Session("job", dir=tmp_path / host, redis=redis_server.url)
        learn(session, *names)
        session.finish()
        return session

    job("stale", "old", "during")
    project.shapewise("forget", "--job", "job", "--redis", redis_server.url, *flags)
    redis_server.client.save()
    redis_server.stop()
    for host in ("stale", "fresh"):
        # In a process of its own, which cannot deliver the facts itself later.
        code = f"import facts, shapewise; facts.learn(s := shapewise.Session(), '{host}', 'during')"
        variables = {"SHAPEWISE_DIR": tmp_path / host, "SHAPEWISE_REDIS_URL": redis_server.url}
        variables |= {"SHAPEWISE_JOB": "job", "PYTHONPATH": Path(__file__).parent}
        project.stock("-c", f"{code}; s.finish()", **variables)
    redis_server.start()
    job("stale"), job("fresh")
    spared = {"old"} if "--source" in flags else set()
    assert known(job("new")) == {"stale", "fresh", "during"} | spared


def test_a_job_that_is_killed_after_a_forget_on_another_host_loses_nothing(
    project, redis_server, tmp_path
):
    running = Session("job", dir=tmp_path / "server", redis=redis_server.url)
    learn(running, "before")
    running.flush()
    project.shapewise("forget", "--job", "job", "--redis", redis_server.url)
    learn(running, "after")
    # The session is not used again, so this is its thread's doing.
    wait_until(lambda: known(Session("job", redis=redis_server.url)) == {"after"})


def test_an_expiry_without_a_unit_is_a_warning_and_drops_nothing(redis_server, monkeypatch):
    monkeypatch.setenv("SHAPEWISE_REDIS_EXPIRY", "30")
    learn(session := Session("job", redis=redis_server.url), "x")
    session.flush()
    assert "30d for days" in session.take_warnings()[0]
    assert redis_server.client.ttl("shapewise:profile:job::") == -1


def test_a_command_that_runs_out_of_memory_says_so(tmp_path):
    version = {"file": "", "file_hash": "", "line": 1, "function": "f", "body": "0"}
    entry = {"scalar": "dynamic", "sizes": [2] * 200, "strides": "unset"}
    version["entries"] = [{"source": f"{n:02000}", **entry} for n in range(1000)]
    function = {"name": "f", "caller": "", "versions": [version]}
    text = json.dumps({"format": "shapewise", "version": 2, "functions": [function]})
    (tmp_path / "large.json").write_text(text)
    done = subprocess.run(
        [SHAPEWISE, "plan", tmp_path / "large.json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "out of memory" in done.stderr


@pytest.mark.slow
def test_a_sticky_base_of_another_width_lends_one_symbol_and_is_named(project):
    program = "sticky_base_profile.py"
    project.run(program, "4x64", "8x64", job="first", TORCH_COMPILE_STICKY_PGO_WRITE="base")
    assert result(project.run(program, TORCH_COMPILE_STICKY_PGO_READ="base"))["symints"] == [1]
    assert result(project.run(program))["symints"] == [1]
    assert 'sticky base "base"' in project.shapewise("explain", "--job", "job").stdout
