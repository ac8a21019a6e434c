"""Programs that must give eager's answers through the generic graph, a trial and its verdict.

`python specialize_cases.py NAME...` prints, for each, how many variants were compiled.
"""

import gc
import json
import logging
import sys
import threading

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

# Enough for a trial to end, whichever way it goes.
CALLS = 220
CASES = {}


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("shapewise").addHandler(self)
        logging.getLogger("shapewise").setLevel(logging.INFO)

    def emit(self, record):
        self.lines.append(record.getMessage())

    def take(self):
        lines, self.lines = self.lines, []
        return {
            "variants": sum("compiling a static variant" in line for line in lines),
            "verdicts": sum(" µs against " in line for line in lines),
            "refusals": [line for line in lines if "no static" in line or "not compile" in line],
        }


def case(function):
    CASES[function.__name__] = function
    return function


def compiled(function):
    return torch.compile(function, backend="shapewise", dynamic=True)


def agree(function, make_inputs, calls=CALLS, **tolerance):
    """Compares results, and the inputs afterwards."""
    ours = compiled(function)
    for call in range(calls):
        torch.manual_seed(call)
        mine = make_inputs(call)
        torch.manual_seed(call)
        theirs = make_inputs(call)
        assert_close(ours(*mine), function(*theirs), **tolerance)
        assert_close(mine, theirs, **tolerance)


def gradients(loss, tensors):
    return loss, torch.autograd.grad(loss, tensors)


@case
def mutation():
    def step(total, x):
        total.add_(x.sum(0))
        return x.mul_(2)[1:]

    agree(step, lambda _: (torch.randn(5), torch.randn(7, 5)))


@case
def odd_strides():
    def scaled(x):
        return x * 2 + 1

    def window(call):
        # Two layouts of one size, each at a new offset on every call.
        wide = torch.randn(500, 30 + 7 * (call % 2))
        return (wide[2 + call : 11 + call, 2:22:2].t(),)

    agree(scaled, window, calls=2 * CALLS)


@case
def aliases_in_one_call():
    def tail(a, b):
        return a + 1, b[1:]

    def pair(call):
        both = torch.randn(2, 6)
        # They share storage around the compile of the variant, and at no other time.
        if 2 <= call < 8:
            return both[0].detach(), both[1].detach()
        return torch.randn(6), torch.randn(6)

    agree(tail, pair)


@case
def mutated_aliases():
    def bump(a, b):
        a.add_(1)
        return a + b

    def overlapping(_):
        base = torch.randn(9)
        return base[:6], base[3:]

    agree(bump, overlapping, calls=8)


@case
def numbers():
    def scaled(x, count, scale):
        return x[:count] * scale + count, count * 2

    agree(scaled, lambda call: (torch.randn(9), 4, 0.5 + call))


@case
def graph_breaks():
    def halves(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.t() @ y

    agree(halves, lambda _: (torch.randn(6, 4),))


@case
def autocast():
    weight = torch.randn(8, 8, requires_grad=True)

    def loss(x):
        return F.linear(x, weight).float().square().mean()

    ours = compiled(loss)
    for _ in range(CALLS):
        x = torch.randn(5, 8)
        with torch.autocast("cpu", torch.bfloat16):
            mine, theirs = ours(x), loss(x)
        assert_close(gradients(mine, weight), gradients(theirs, weight), rtol=2e-2, atol=2e-2)


@case
def checkpointing():
    def block(x):
        # Its static and dynamic graphs save different tensors.
        return F.layer_norm(x, x.shape[-1:]).softmax(0) * x.mean(0) + x.cumsum(1).tanh()

    def loss(run, x):
        for _ in range(3):
            x = checkpoint(run, x, use_reentrant=False)
        return x.sum()

    ours = compiled(block)
    # A recomputation that stayed in a cycle would hold its tensors, and keep the trial from ending.
    gc.disable()
    for _ in range(CALLS):
        x = torch.randn(6, 4, requires_grad=True)
        # Two forward passes wait for their backward passes, as in a pipeline.
        first, second = loss(ours, x), loss(ours, x)
        mine = [gradients(first, x), gradients(second, x)]
        assert_close(mine, [gradients(loss(block, x), x)] * 2, rtol=1e-3, atol=1e-3)
    gc.enable()


@case
def threads():
    def cubed(x):
        return x**3 - 1

    ours, failures = compiled(cubed), []
    ours(torch.randn(9))

    def serve(size):
        try:
            for _ in range(CALLS):
                x = torch.randn(size)
                assert_close(ours(x), cubed(x))
        except Exception as error:
            failures.append(error)

    workers = [threading.Thread(target=serve, args=(size,)) for size in (5, 5, 5, 6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    # A thread that found another compiling went on without its own variant.
    serve(5)
    serve(6)
    if failures:
        raise failures[0]


@case
def inference_mode():
    def shifted(x):
        return x.add_(1) * 3

    with torch.inference_mode():
        agree(shifted, lambda _: (torch.randn(7),))


@case
def subgraphs():
    def either(x):
        y = checkpoint(lambda x: x.sin() * x.shape[0], x, use_reentrant=False)
        return torch.cond(y.sum() > 0, lambda y: y + y.shape[0], lambda y: y * 2, (y,))

    agree(either, lambda _: (torch.randn(7),))


@case
def sizes_from_data():
    def positive(x):
        return x[x > 0] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        agree(positive, lambda _: (torch.randn(9),))


@case
def random_numbers():
    def noisy(x):
        return x + torch.rand_like(x)

    ours = compiled(noisy)
    # Only the first call sees the setting, and the variant must keep it.
    with torch._inductor.config.patch(fallback_random=True):
        ours(torch.zeros(7))
    torch.manual_seed(0)
    mine = [ours(torch.zeros(7)) for _ in range(CALLS)]
    torch.manual_seed(0)
    assert_close(mine, [noisy(torch.zeros(7)) for _ in range(CALLS)])


if __name__ == "__main__":
    torch.set_num_threads(1)
    log, counts = Log(), {}
    for name in sys.argv[1:]:
        CASES[name]()
        counts[name] = log.take()
    print(json.dumps(counts))
