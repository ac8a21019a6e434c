"""Writes and reads simple facts through a session, with no PyTorch."""

from shapewise import CodeId, FrameStateSizeEntry


def learn(session, *names):
    compile = session.compile(CodeId("f"))
    for name in names:
        compile.observe(name, FrameStateSizeEntry.scalar(1))
    compile.succeeded()


def known(session):
    return {name for _, entries in session.profile().functions() for name in entries}
