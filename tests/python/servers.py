"""Real Redis servers on free loopback ports."""

import contextlib
import os
import shutil
import socket
import subprocess
import threading
import time

import redis

# Set it to `valkey-server` to run the same tests on Valkey.
PROGRAM = os.environ.get("TEST_REDIS_SERVER", "redis-server")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


class RedisServer:
    def __init__(self, folder, *options, config=""):
        assert shutil.which(PROGRAM), f"{PROGRAM} is missing; scripts/test says how to install it"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port)
        self._log = folder / "log"
        (folder / "redis.conf").write_text(config)
        self._command = [PROGRAM, folder / "redis.conf", *options, "--port", self.port]
        self._command += ["--bind", "127.0.0.1", "--dir", folder, "--logfile", self._log]
        if "--sentinel" not in options:
            self._command += ["--save", ""]
        self.start()

    def start(self):
        self.process = subprocess.Popen([str(word) for word in self._command])
        wait_until(self._is_listening)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, self._log.read_text() if self._log.exists() else ""
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class DistantLink:
    """A way to one of our own servers on which each request takes `delay` seconds."""

    def __init__(self, port, delay):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, args=[port, delay], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self, port, delay):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", port))
                for ends in (near, far, delay), (far, near, 0):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    @staticmethod
    def _pump(source, sink, delay):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 20):
                time.sleep(delay)
                sink.sendall(data)
