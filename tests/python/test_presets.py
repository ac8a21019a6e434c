"""`shapewise.torch.options` and `shapewise.torch.compile`, against the installed Inductor."""

import os

import pytest
from harness import result

import shapewise

PRESETS = ("default", "maximum", "debug")


@pytest.mark.oldest
def test_presets_hold_only_options_that_inductor_has():
    import torch._inductor

    default, maximum, debug = map(shapewise.torch.options, PRESETS)
    assert set(default) <= set(torch._inductor.list_options())
    assert [value for name, value in default.items() if name.endswith("_opt_level")] == ["-O2"]
    assert 4 <= default["compile_threads"] <= 32
    assert {name for name in default if maximum[name] != default[name]} == {
        "max_autotune",
        "coordinate_descent_tuning",
    }
    assert debug["debug"] and debug["trace.enabled"] and not default["debug"]


def test_options_follow_the_target_the_release_and_the_log_level(monkeypatch):
    from torch._inductor import config

    tma = "triton.enable_persistent_tma_matmul"
    targets = ("sm_80", "sm_90", "gfx942")
    assert [shapewise.torch.options(target=one)[tma] for one in targets] == [False, True, False]
    monkeypatch.delitem(config._config, "dce")
    monkeypatch.setenv("SHAPEWISE_LOG", "info")
    options = shapewise.torch.options(overrides={"shape_padding": False})
    assert "dce" not in options
    assert (options["verbose_progress"], options["shape_padding"]) == (True, False)


def test_bad_names_are_named():
    with pytest.raises(ValueError, match='"fastest" is not one of default, maximum and debug'):
        shapewise.torch.compile(preset="fastest")
    with pytest.raises(ValueError, match="no option 'max_autotun'; did you mean 'max_autotune'"):
        shapewise.torch.compile(abs, options={"max_autotun": True})


def test_the_off_switch_returns_the_function_itself(monkeypatch):
    monkeypatch.setenv("SHAPEWISE_DISABLE", "1")
    assert shapewise.torch.compile(abs) is abs
    assert shapewise.torch.compile(preset="debug", fullgraph=True)(abs) is abs


@pytest.mark.oldest
@pytest.mark.slow
def test_every_preset_compiles_and_runs_a_model(project, quick_inductor):
    project.write(
        "presets.py",
        f"""
        import json, torch, shapewise
        from torch._inductor import config

        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
        x, seen = torch.randn(4, 8), []

        def note(graph):
            seen.append([config.dce, config.max_autotune, config.trace.enabled])

        for preset in {PRESETS}:
            torch.compiler.reset()
            compiled = shapewise.torch.compile(
                model, preset=preset, fullgraph=True, options={{"post_grad_custom_pre_pass": note}}
            )
            with torch.no_grad():
                torch.testing.assert_close(compiled(x), model(x))
        print(json.dumps(seen))
        """,
    )
    assert result(project.stock("presets.py")) == [
        [True, False, False],
        [True, True, False],
        [True, False, True],
    ]


def test_this_machines_gpu_is_read_without_starting_its_driver(monkeypatch, tmp_path):
    for listing, has_tma in [("8.0", False), ("9.0", True), ("No devices were found", False)]:
        (folder := tmp_path / listing).mkdir()
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho {listing}\n")
        (folder / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        assert shapewise.torch.options()["triton.enable_persistent_tma_matmul"] == has_tma
