"""Programs from public bug reports: each cause is named, and each floor is reached."""

import json

import pytest
from harness import result

ZERO_OR_ONE = "size-0-or-1"
# The floor, the kinds of which one must be listed, and the sources that it must be listed for.
PROGRAMS = {
    "layer_index_attribute": (1, {"number"}, ["layer_idx"]),
    "many_weight_shapes": (1, {"size"}, ["weights"]),
    "rare_short_features": (9, {ZERO_OR_ONE}, ["clicks", "views", "likes", "shares"]),
    "single_requests": (2, {ZERO_OR_ONE}, ["input_ids"]),
    "codebook_decoder": (4, {ZERO_OR_ONE}, ["L['x']"]),
    "flex_attention_lengths": (3, {ZERO_OR_ONE}, ["query"]),
    "grad_flags_vary": (8, {"grad"}, ["signal", "control"]),
    "heads_keyed_by_name": (10, {"value"}, ["field"]),
    "layers_one_by_one": (7, {"value"}, ["is_initialized"]),
    "sharded_packed_sequences": (None, {"pinned"}, ["L['x']"]),
    "one_cycle_momentum": (None, {"number", "pinned"}, ["betas"]),
}


def each(*quick):
    return [pytest.param(it, marks=[] if it in quick else [pytest.mark.slow]) for it in PROGRAMS]


def run(project, name, **variables):
    """The program's last line, or None if it crashed; and the record of that run."""
    backend = "aot_eager" if name == "one_cycle_momentum" else ""
    done = project.run(f"{name}.py", status=None, COUNTED_BACKEND=backend, **variables)
    record = json.loads(project.shapewise("why", "--job", "job", "--json").stdout)
    if done.returncode == 0:
        assert record["compiles"] == result(done)["graphs"]
        assert bool(record["fell_back"]) == result(done)["fell_back"]
        assert ("fell back to eager" in done.stderr) == result(done)["fell_back"]
    assert record["finished"] == (done.returncode == 0)
    return result(done) if done.returncode == 0 else None, record


@pytest.mark.parametrize("name", each("layer_index_attribute", "sharded_packed_sequences"))
def test_why_names_the_cause_within_two_runs(project, name):
    _, kinds, missing = PROGRAMS[name]
    for _ in range(2):
        if missing:
            causes = run(project, name, SHAPEWISE_REMEDIES=0)[1]["causes"]
            sources = " ".join(cause["source"] for cause in causes if cause["kind"] in kinds)
            missing = [source for source in missing if source not in sources]
    assert missing == []


@pytest.mark.parametrize("name", each("layer_index_attribute"))
def test_the_second_run_reaches_the_floor_with_eagers_result(project, name):
    floor = PROGRAMS[name][0]
    (cold, _), (warm, record) = run(project, name), run(project, name)
    eager = result(project.stock(f"{name}.py", EAGER=1))
    assert [cold["checksum"], warm["checksum"]] == pytest.approx([eager["checksum"]] * 2, abs=2e-3)
    if floor is None:
        assert record["remedies"] == []
    else:
        assert (warm["graphs"], cold["fell_back"], warm["fell_back"]) == (floor, False, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "graphs"),
    [
        ("sharded_packed_sequences", "int(x.shape[0])", "x.shape[0]", 1),
        (
            "one_cycle_momentum",
            "    update()\n",
            "    group = optimizer.param_groups[0]\n"
            "    group['betas'] = tuple(map(torch.as_tensor, group['betas']))\n    update()\n",
            1,
        ),
    ],
)
def test_the_advice_for_programs_with_no_floor_works(project, name, old, new, graphs):
    run(project, name)
    project.edit(f"{name}.py", old, new)
    assert run(project, name)[0]["graphs"] == graphs
