"""Functions that are traced at each start, or run uncompiled. With `K` at 3 each has its cure."""

import os
import random
import sys

import torch
from switched import K, X, case, gives, main
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

IS_CURED = K == 3
os.environ["FACTOR"] = "2"
FACTOR = int(os.environ["FACTOR"])


@case
def moved_out():
    def draws(x):
        return x[: draw()]

    draw = lambda: random.randint(2, 2)  # noqa: E731
    draw = torch.compiler.disable(draw) if IS_CURED else draw
    return gives(draws, X[:2])


@case
def inductor_is_used():
    def elsewhere(x):
        return x[:2]

    return gives(elsewhere, X[:2], backend="inductor" if IS_CURED else "aot_eager")


class RefuseBackward(CustomGraphPass):
    def __call__(self, graph):
        if any("tangents" in node.name for node in graph.nodes):
            raise RuntimeError("no kernel")

    def uuid(self):
        return "refuses"


@case
def pass_is_named():
    def rewritten(x):
        return x[:2]

    rewrite = RefuseBackward() if IS_CURED else lambda _: None
    return gives(rewritten, X[:2], options={"post_grad_custom_post_pass": rewrite})


@case
def with_no_grad():
    def scores(x):
        return x @ x

    x = torch.eye(32, requires_grad=True)
    with torch.set_grad_enabled(not IS_CURED):
        return gives(scores, x, x, options={"post_grad_custom_post_pass": RefuseBackward()})


@case
def traced_in_place_of_allowed():
    def calls(x):
        return halve(x)

    halve = lambda x: x[:2]  # noqa: E731
    halve = halve if IS_CURED else torch.compiler.allow_in_graph(halve)
    return gives(calls, X[:2])


@case
def read_once():
    def passed(x):
        return cut(x)

    reads = (lambda: FACTOR) if IS_CURED else (lambda: int(os.environ["factor".upper()]))
    cut = torch.library.custom_op(
        "cases::cut", lambda x: x[:2].clone(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    cut.register_fake(lambda x: x.new_empty(reads()))
    return gives(passed, X[:2])


@case
def turned_off():
    def profiled(x):
        return x[:2]

    sys.setprofile(None if IS_CURED else lambda *_: None)
    try:
        return gives(profiled, X[:2])
    finally:
        sys.setprofile(None)


@case
def out_of_the_loop():
    def looping(x):
        for _ in range(2):
            x = x[1:]
            if not IS_CURED:
                torch._dynamo.graph_break()
        torch._dynamo.graph_break()
        return x

    return gives(looping, X[2:])


@case
def side_effect_is_skipped():
    calls = []

    def noting(x):
        calls.append(1)
        return x[:2]

    def checkpointing(x):
        return checkpoint(noting, x, use_reentrant=False)

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=IS_CURED):
        return gives(checkpointing, X[:2])


main()
