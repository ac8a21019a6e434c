"""Names stay text in the log."""

import shapewise
from shapewise import _log

NAME, ESCAPED = "f\x1b[31m\nX\u202e", r"f\u{1b}[31m\nX\u{202e}"


def test_a_name_reaches_every_handler_escaped(caplog, capsys, monkeypatch):
    _log.logger.warning("%s: 100%% %s", NAME, "\udcff")
    assert caplog.messages == [rf"{ESCAPED}: 100% \udcff"]
    monkeypatch.setattr(_log.logger, "propagate", False)
    _log.logger.warning("%s", NAME)
    assert capsys.readouterr().err == f"shapewise: warning: {ESCAPED}\n"


def test_the_warnings_and_tables_of_the_library_are_escaped(tmp_path):
    (tmp_path / NAME).write_text("")
    (warning,) = shapewise.Session("job", dir=tmp_path / NAME / "store").take_warnings()
    assert ESCAPED in warning

    def function(block):
        return block

    function.__qualname__ = NAME
    tuned = shapewise.autotune([{"block": 1}, {"block": 2}], check=False)(function)
    tuned()
    assert ESCAPED in str(tuned.sweeps[0])
