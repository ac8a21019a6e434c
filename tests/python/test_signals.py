"""The command under `shapewise run` gets each signal as often as it would without."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import SHAPEWISE
from servers import wait_until

# Real-time signals queue up, and the others are taken at once, so that no repeat is hidden.
LISTENS = """
import os, signal, sys
if sys.argv[1:]:
    os.setpgid(0, 0)
everything = signal.valid_signals() - {signal.SIGCHLD}
signal.pthread_sigmask(signal.SIG_BLOCK, everything)
print(os.getpid(), flush=True)
while (number := signal.sigwait(everything)) != signal.SIGRTMAX:
    print(int(number), flush=True)
"""


class Job:
    def __init__(self, *arguments, **options):
        command = [SHAPEWISE, "run", "--", sys.executable, "-S", "-c", LISTENS, *arguments]
        self.run = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
        self.command = int(self.run.stdout.readline())
        wait_until(lambda: "signal-witness" in self.children().values())

    def children(self):
        listed = Path(f"/proc/{self.run.pid}/task/{self.run.pid}/children").read_text().split()
        return {
            int(pid): Path(f"/proc/{pid}/cmdline").read_text().partition("\0")[0] for pid in listed
        }

    def witness(self):
        return next(pid for pid in self.children() if pid != self.command)

    def next(self):
        return int(self.run.stdout.readline())

    def rest(self):
        """The signals that have not been read. `run` passes them on in order."""
        self.run.send_signal(signal.SIGRTMAX)
        output = self.run.communicate(timeout=30)[0]
        assert self.run.returncode == 0
        return list(map(int, output.split()))


@pytest.fixture
def start():
    jobs = []

    def start(*arguments, **options):
        jobs.append(Job(*arguments, **{"start_new_session": True, **options}))
        return jobs[-1]

    yield start
    for job in jobs:
        job.run.kill()
        job.run.wait()


def test_every_signal_that_asks_something_of_a_program_is_passed_on(start):
    names = "HUP INT QUIT ABRT USR1 USR2 ALRM TERM URG XCPU XFSZ VTALRM PROF WINCH IO PWR RTMIN"
    job = start()
    for number in [*(getattr(signal, f"SIG{name}") for name in names.split()), signal.SIGRTMIN + 5]:
        job.run.send_signal(number)
        assert job.next() == number
    assert job.rest() == []


@pytest.mark.parametrize("arguments", [[], ["own group"]])
def test_a_signal_to_the_group_arrives_once(start, arguments):
    job = start(*arguments)
    for number in (signal.SIGTERM, signal.SIGRTMIN, signal.SIGRTMIN):
        os.killpg(job.run.pid, number)
        assert job.next() == number
    job.run.send_signal(signal.SIGRTMIN)
    assert (job.next(), job.rest()) == (signal.SIGRTMIN, [])


def test_a_signal_to_each_process_in_turn_arrives_once(start):
    job = start()
    for pid in [*job.children(), job.run.pid]:
        os.kill(pid, signal.SIGRTMIN)
    assert job.rest() == [signal.SIGRTMIN]


@pytest.mark.parametrize("arguments", [[], ["own group"]])
def test_the_keys_of_a_terminal_arrive_once(start, arguments):
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    job = start(*arguments, preexec_fn=lambda: os.close(os.open(name, os.O_RDWR)))
    for key, number in [(b"\x03", signal.SIGINT), (b"\x1c", signal.SIGQUIT)]:
        os.write(keyboard, key)
        assert job.next() == number
    assert job.rest() == []
    os.close(keyboard)
    os.close(terminal)


def test_no_signal_is_lost_to_the_witness(start):
    job = start()
    witness = job.witness()
    assert "shapewise" not in Path(f"/proc/{witness}/cmdline").read_text()
    subprocess.run(["sh", "-c", f"kill -TERM {witness}"], check=True)
    job.run.send_signal(signal.SIGTERM)
    assert job.next() == signal.SIGTERM
    os.kill(witness, signal.SIGKILL)
    job.run.send_signal(signal.SIGUSR1)
    assert (job.next(), job.rest()) == (signal.SIGUSR1, [])


def test_the_witness_ends_with_a_run_that_is_killed(start):
    job = start()
    status = Path(f"/proc/{job.witness()}/status")
    job.run.kill()

    def has_ended():
        try:
            return "zombie" in status.read_text()
        except OSError:
            return True

    assert job.run.wait() == -signal.SIGKILL
    wait_until(has_ended)


@pytest.mark.parametrize("is_ignored", [True, False])
def test_an_ignored_or_blocked_sigchld_is_inherited_and_costs_no_status(is_ignored):
    def prepare():
        if is_ignored:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        else:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])

    def outcome(*wrapper):
        command = [*wrapper, "grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
        done = subprocess.run(command, preexec_fn=prepare, capture_output=True, timeout=30)
        bit = 1 << (signal.SIGCHLD - 1)
        return done.returncode, [bool(int(mask, 16) & bit) for mask in done.stdout.split()[1::2]]

    assert outcome(SHAPEWISE, "run", "--") == outcome() == (0, [not is_ignored, is_ignored])
