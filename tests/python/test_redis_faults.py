"""Whatever Redis does, the job ends, warns once with the cause, and starts warm from its folder."""

import contextlib
import socket
import threading
import time

import pytest
from facts import known, learn
from harness import result, warnings
from servers import free_port

from shapewise import Session

KEY = "shapewise:profile:job::"


@pytest.fixture
def fake_server():
    """Listens on loopback, and gives each connection to `serve`."""
    listener = socket.create_server(("127.0.0.1", 0))

    def start(serve):
        def accept():
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(
                        target=guarded, args=[listener.accept()[0]], daemon=True
                    ).start()

        def guarded(connection):
            with contextlib.suppress(OSError), connection:
                serve(connection)

        threading.Thread(target=accept, daemon=True).start()
        return f"redis://127.0.0.1:{listener.getsockname()[1]}"

    yield start
    listener.shutdown(socket.SHUT_RDWR)
    listener.close()


def silent(connection):
    while connection.recv(4096):
        pass


def dripping(connection):
    """Keeps every socket timeout from firing."""
    connection.sendall(b"*1\r\n$100\r\n")
    for _ in range(100):
        time.sleep(0.2)
        connection.sendall(b"x")


def web_server(connection):
    while connection.recv(4096):
        connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")


def check_job_survives(url, cause):
    learn(earlier := Session("job"), "earlier")
    earlier.finish()
    session = Session("job", redis=url)
    assert known(session) == {"earlier"}
    for name in "abc":
        learn(session, name)
    session.finish()
    (warning,) = session.take_warnings()
    assert cause in warning and "hunter" not in warning
    assert known(Session("job")) == {"earlier", *"abc"}


def test_absent():
    check_job_survives(f"redis://127.0.0.1:{free_port()}", "refused")


@pytest.mark.parametrize(
    ("serve", "cause"),
    [(silent, "did not answer"), (dripping, "did not answer"), (web_server, "protocol")],
)
def test_not_answering_as_redis_does(fake_server, serve, cause):
    check_job_survives(fake_server(serve), cause)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["CONFIG", "SET", "maxmemory", "1"], "out of memory"),
        (["REPLICAOF", "127.0.0.1", free_port], "read-only"),
        (["CONFIG", "SET", "requirepass", "secret"], "needs a password"),
        (["SET", KEY, "a string"], "wrong type"),
        (["HSET", KEY, "field", "garbage"], "not a .shapes file"),
        (["HSET", KEY, b"\xff", "garbage"], "cannot be read"),
        (["CLIENT", "PAUSE", "10000"], "did not answer"),
    ],
)
def test_a_real_server_in_trouble(redis_server, command, cause):
    redis_server.client.execute_command(*(w() if callable(w) else w for w in command))
    check_job_survives(redis_server.url, cause)
    if command[0] in ("SET", "HSET"):
        value = (
            redis_server.client.get(KEY)
            if command[0] == "SET"
            else redis_server.client.hget(KEY, command[2])
        )
        assert value == command[-1].encode()


def test_a_wrong_password(start_redis):
    server = start_redis("--requirepass", "secret")
    check_job_survives(f"redis://:hunter2@127.0.0.1:{server.port}", "refused the password")


def test_a_restart_loses_nothing_for_good(redis_server, tmp_path):
    session = Session("job", redis=redis_server.url)
    learn(session, "before")
    session.flush()
    redis_server.stop()
    learn(session, "during")
    session.finish()
    redis_server.start()
    learn(session, "after")
    session.finish()
    assert len(session.take_warnings()) == 1
    assert known(Session("job", dir=tmp_path / "a", redis=redis_server.url)) == {"during", "after"}
    Session("job", redis=redis_server.url).finish()
    assert len(known(Session("job", dir=tmp_path / "b", redis=redis_server.url))) == 3


@pytest.mark.slow
def test_a_real_job_with_pytorchs_remote_switch_on_a_silent_server(project, fake_server):
    project.run("ranks.py", "4x4 8x4")
    remote = {
        "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_REMOTE_PGO": 1,
        "TORCHINDUCTOR_REDIS_URL": fake_server(silent),
    }
    done = project.run("ranks.py", "4x4 8x4", timeout=120, **remote)
    assert result(done)["graphs"] == 1
    assert len(warnings(done)) == 1
