"""A program whose graphs say which code ran, and take as long as a test wants.

`python specialize_probe.py NAME...` prints, for each scenario, a letter a call (G for the generic
graph, V for a variant) and how many variants were traced. It knows nothing of Shapewise.
"""

import json
import os
import signal
import sys
import time

import torch
from torch.utils.checkpoint import checkpoint

ran, traced, SCENARIOS = [], [], {}


@torch.library.custom_op("probe::work", mutates_args=())
def work(x: torch.Tensor, letter: str, seconds: float, backward_seconds: float) -> torch.Tensor:
    ran.append(letter)
    time.sleep(seconds)
    return x * 2


work.register_fake(lambda x, *_: torch.empty_like(x))
work.register_autograd(
    lambda context, grad: (work(grad, "", context.seconds, 0.0), None, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seconds", inputs[3]),
)


@torch._dynamo.allow_in_graph
def marked(x, generic, static):
    """Each of `generic` and `static` is the seconds forward and backward, or None to fail."""
    if not isinstance(x.shape[0], int):
        return work(x, "G", *generic)
    traced.append((x.shape[0], torch._inductor.config.max_fusion_size))
    if static == FULL_DISK:
        raise OSError(28, "No space left on device")
    if static is None:
        raise RuntimeError("no static code for this")
    return work(x, "V", *static)


FAST, SLOW, FULL_DISK = (0.0, 0.0), (0.004, 0.0), (-1.0, -1.0)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def serve(function, sizes, requires_grad=False, **options):
    compiled = torch.compile(function, **options)
    for size in sizes:
        x = torch.ones(size, requires_grad=requires_grad)
        torch._dynamo.mark_dynamic(x, 0)
        y = compiled(x)
        assert y.tolist() == [2.0] * size
        if requires_grad:
            y.sum().backward()


@scenario
def wins():
    serve(lambda x: marked(x, SLOW, FAST), [5] * 90 + [6], options={"max_fusion_size": 17})


@scenario
def loses():
    serve(lambda x: marked(x, FAST, SLOW), [5] * 90)


@scenario
def fails():
    serve(lambda x: marked(x, SLOW, None), [5] * 20)


@scenario
def disk_is_full():
    serve(lambda x: marked(x, SLOW, FULL_DISK), [5] * 20)


@scenario
def loses_backward():
    serve(lambda x: marked(x, SLOW, (0.0, 0.012)), [5] * 90, requires_grad=True)


@scenario
def many_shapes():
    serve(lambda x: marked(x, SLOW, FAST), list(range(5, 12)) * 8)


@scenario
def deterministic():
    def step(x):
        return marked(x, SLOW, FAST)

    # The first run may measure; later ones have a winner for 5 and only traffic for 6.
    is_on = "LATER" in os.environ
    torch.use_deterministic_algorithms(is_on)
    serve(step, [5] * 90 + [6] * (20 if is_on else 3))
    torch.use_deterministic_algorithms(False)


@scenario
def no_more_compiles():
    def step(x):
        return marked(x, SLOW, FAST)

    serve(step, [5])
    with torch.compiler.set_stance("fail_on_recompile"):
        serve(step, [5] * 10)


@scenario
def cost_rule():
    hot_after = os.environ.pop("SHAPEWISE_HOT_AFTER")
    compiled = torch.compile(lambda x: marked(x, (0.05, 0.0), FAST), dynamic=True)
    while "V" not in ran and len(ran) < 1000:
        compiled(torch.ones(5))
    os.environ["SHAPEWISE_HOT_AFTER"] = hot_after


@scenario
def recomputed():
    compiled = torch.compile(lambda x: marked(x, SLOW, FAST).sin(), dynamic=True)
    for _ in range(30):
        x = torch.ones(5, requires_grad=True)
        losses = [checkpoint(compiled, x, use_reentrant=False).sum() for _ in range(2)]
        sum(losses).backward()
        ran.append(" ")


@scenario
def forked_and_killed():
    def step(x):
        return marked(x, FAST, FAST)

    serve(step, [5] * 3)
    if (child := os.fork()) == 0:
        serve(step, [5] * 4)
    time.sleep(float(os.environ["LIFETIME"]))
    if child:
        os.waitpid(child, 0)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    torch.set_num_threads(1)
    report = {}
    for name in sys.argv[1:]:
        SCENARIOS[name]()
        report[name] = {"ran": "".join(ran), "traced": sorted(set(traced))}
        ran.clear()
        traced.clear()
    print(json.dumps(report))
