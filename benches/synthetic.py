"""The benchmarks' data: functions of 50 sources, each with its own name of about 100 letters."""

import random
from collections.abc import Iterator

from shapewise import CodeId, FrameStateSizeEntry, Profile

SOURCES = 50
_PARTS = ["self_attn", "cross_attn", "mlp", "router", "adapter"]
_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj"]
_WIDTHS = [64, 128, 256, 384, 512, 768, 1024, 2048, 3072, 4096]

Sighting = tuple[str, tuple[int, ...], tuple[int, ...]]


def sightings(function: int, rank: int = 0, *, all_distinct: bool = False) -> Iterator[Sighting]:
    """One function's sources with their sizes and strides. One in ten depends on the rank."""
    rng = random.Random(function)
    for index in range(SOURCES):
        layer = f"['layers']._modules['{function}']._modules['{_PARTS[index // 10]}']"
        leaf = f"['{_LAYERS[index // 2 % 5]}']._parameters['{('weight', 'bias')[index % 2]}']"
        sizes = [rng.choice(_WIDTHS) for _ in range(rng.randint(1, 4))]
        if index % 10 == 0:
            sizes[0] = 2 + rank
        if all_distinct:
            sizes[-1] = 5000 + function * SOURCES + index
        strides = [1] * len(sizes)
        for dim in reversed(range(len(sizes) - 1)):
            strides[dim] = strides[dim + 1] * sizes[dim + 1]
        yield f"L['self']._modules{layer}._modules{leaf}", tuple(sizes), tuple(strides)


def code_id(function: int) -> CodeId:
    return CodeId(f"model.forward_{function}", file="model.py", contents=b"", line=function + 1)


def profile(entries: int, *, all_distinct: bool = False) -> Profile:
    built = Profile()
    for function in range(entries // SOURCES):
        identity = code_id(function)
        for source, sizes, strides in sightings(function, all_distinct=all_distinct):
            built.record(identity, source, FrameStateSizeEntry.tensor(sizes, strides))
    return built


def ranks(count: int, entries: int) -> Iterator[Profile]:
    """Profiles of ranks that each saw a batch size of their own."""
    shared, varying = Profile(), []
    for function in range(entries // SOURCES):
        for index, (source, sizes, strides) in enumerate(sightings(function)):
            if index % 10 == 0:
                varying.append((code_id(function), source, sizes, strides))
            else:
                shared.record(code_id(function), source, FrameStateSizeEntry.tensor(sizes, strides))
    for rank in range(count):
        built = Profile()
        built.merge(shared)
        for identity, source, sizes, strides in varying:
            seen = FrameStateSizeEntry.tensor((2 + rank, *sizes[1:]), strides)
            built.record(identity, source, seen)
        yield built
