"""`shapewise run` is invisible to its command."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import SHAPEWISE, result, warnings
from servers import wait_until

import shapewise


def start(program, **options):
    command = [SHAPEWISE, "run", "--", sys.executable, "-u", "-c", program]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_output_input_and_exit_status_pass_through():
    child = start("import sys; print(input()[::-1]); sys.exit(7)", stdin=subprocess.PIPE)
    assert (child.communicate("abc\n")[0], child.returncode) == ("cba\n", 7)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_reaches_the_command_and_its_death_becomes_ours(number):
    child = start(
        "import os, time; print(os.getpid()); time.sleep(60)",
        stderr=subprocess.DEVNULL,
        # A shell's background job, as this test run may be, starts with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    status = Path(f"/proc/{int(child.stdout.readline())}/status")
    child.send_signal(number)
    assert child.wait(30) == -number
    wait_until(lambda: not status.exists() or "zombie" in status.read_text())


COUNTS_INTERRUPTS = """
import signal, sys, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("ready")
while not seen:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(len(seen))
"""


def test_ctrl_c_in_a_terminal_arrives_once():
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)

    def take_terminal():
        os.setsid()
        os.close(os.open(name, os.O_RDWR))

    child = start(COUNTS_INTERRUPTS, stdin=terminal, stderr=terminal, preexec_fn=take_terminal)
    assert child.stdout.readline() == "ready\n"
    os.write(keyboard, b"\x03")
    assert child.wait(30) == 1


def test_an_ignored_signal_stays_ignored(project):
    program = "import signal; print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)"
    done = project.execute("nohup", SHAPEWISE, "run", "--", sys.executable, "-c", program)
    assert done.stdout == "True\n"


def test_another_sitecustomize_still_runs_and_a_plain_child_imports_nothing_more(project):
    (site := project.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text("MINE = True")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    program = "import sys, sitecustomize; print(sitecustomize.MINE, sorted(sys.modules), sys.path)"
    ours = project.run("-c", program, PYTHONPATH=path)
    assert ours.stdout == project.stock("-c", program, PYTHONPATH=path).stdout
    assert ours.stderr.endswith("(nothing was compiled)\n")


def test_a_launch_script_may_replace_the_python_path(project):
    program = "import sys; print([type(finder).__module__ for finder in sys.meta_path][0])"
    script = f'export PYTHONPATH=$PWD; "{sys.executable}" -c "{program}"'
    assert project.shapewise("run", "--", "sh", "-c", script).stdout == "sitecustomize\n"


def test_importing_the_package_does_not_import_pytorch(project):
    project.stock("-c", "import shapewise.torch, sys; assert 'torch' not in sys.modules")


@pytest.mark.slow
def test_install_in_the_program_works_under_run_too(project):
    project.edit(
        "ranks.py",
        "import torch\n",
        "import shapewise.torch\nshapewise.torch.install()\nimport torch\n",
    )
    assert warnings(project.run("ranks.py", "4x4 8x4")) == []
    assert result(project.stock("ranks.py", "4x4 8x4", SHAPEWISE_JOB="job"))["graphs"] == 1
    assert result(project.run("ranks.py", "4x4 8x4", SHAPEWISE_DISABLE="Yes"))["graphs"] == 2


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("SHAPEWISE_REDIS_EXPIRY", "never")
    for call in (shapewise.torch.install, shapewise.Session):
        with pytest.raises(shapewise.Error, match="SHAPEWISE_REDIS_EXPIRY"):
            call()


FAULTY_FOLDER = """
import json, os, resource, sys, shapewise
if sys.argv[1] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8))
elif os.getuid() == 0:
    os.setuid(65534)
session = shapewise.Session("job", dir=sys.argv[2])
for n in range(3):
    compile = session.compile(shapewise.CodeId("f"))
    compile.observe("n", shapewise.FrameStateSizeEntry.scalar(n))
    compile.succeeded()
session.finish()
print(json.dumps(session.take_warnings()))
"""


@pytest.mark.parametrize(("fault", "cause"), [("full", "too large"), ("read-only", "denied")])
def test_a_folder_that_takes_no_writes_is_one_warning_and_loses_nothing(project, fault, cause):
    session = shapewise.Session("job")
    session.compile(shapewise.CodeId("g")).observe("n", shapewise.FrameStateSizeEntry.scalar(1))
    session.finish()
    stored = project.stored_files()
    for folder in project.store.iterdir():
        folder.chmod(0o755 if fault == "full" else 0o555)
    (warning,) = json.loads(project.stock("-c", FAULTY_FOLDER, fault, project.store).stdout)
    assert cause in warning and str(project.store) in warning
    assert project.stored_files() == stored
