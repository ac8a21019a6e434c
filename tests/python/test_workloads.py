"""Real models in new processes: the second run reaches the floor, with the same results."""

import sys

import pytest
from harness import result, warnings

FLOORS = {"encoder.py": 1, "generate.py": 2, "function_styles.py": 7, "training.py": 3}
MARKS = {
    "encoder.py": pytest.mark.slow,
    "generate.py": pytest.mark.slow,
    "function_styles.py": pytest.mark.slow,
    "training.py": [pytest.mark.oldest, pytest.mark.slow],
}


@pytest.mark.parametrize("program", [pytest.param(p, marks=MARKS.get(p, ())) for p in FLOORS])
def test_the_floor_is_reached_by_us_and_by_stock_with_our_list(project, tmp_path, program):
    cold = result(project.run(program))
    project.shapewise("export", "--job", "job", "--format", "shapes", "-o", "cold.shapes")
    project.folder = project.folder.rename(tmp_path / "moved")
    warm = project.run(program)
    assert cold["graphs"] > result(warm)["graphs"] == FLOORS[program]
    assert warnings(warm) == [] and f"(first run: {cold['graphs']} in " in warm.stderr
    project.shapewise("diff", "cold.shapes", "--job", "job")
    assert not list(tmp_path.rglob("code_state_*"))

    sources = project.shapewise("export", "--job", "job", "--format", "dynamic-sources").stdout
    stock = result(project.stock(program, TORCH_COMPILE_DYNAMIC_SOURCES=sources.strip()))
    assert stock["graphs"] == FLOORS[program]
    assert cold["checksum"] == result(warm)["checksum"] == stock["checksum"]


@pytest.mark.slow
def test_pretrained_minilm_starts_warm_under_a_derived_job_id(project):
    cold, warm = (project.shapewise("run", "--", sys.executable, "minilm.py") for _ in range(2))
    assert (result(cold)["graphs"], result(warm)["graphs"]) == (3, 1)
    assert result(cold)["checksum"] == result(warm)["checksum"]
    assert "job minilm-" in warm.stderr
    assert "1 graph in" in warm.stderr and "(first run: 3 in" in warm.stderr


@pytest.mark.slow
def test_two_models_stay_static_even_when_a_batch_size_is_edited(project):
    runs = [project.run("two_models.py"), project.run("two_models.py")]
    # The compiled function is in transformers, whose file does not change.
    project.edit("two_models.py", "(4, 16)", "(6, 16)")
    runs.append(project.run("two_models.py"))
    assert [result(run)["symints"] for run in runs] == [[0, 0]] * 3
