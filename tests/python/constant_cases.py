"""Functions under `assume_constant_result`, which a check calls. Each case changes one by `K`."""

import itertools
import operator
import os
import random

import torch
from switched import K, X, apart, case, cuts_to, gives, raises, refused

constant = torch.compiler.assume_constant_result


@case
def constant_that_counts():
    numbers = itertools.count(K - 1)
    number = constant(lambda: next(numbers))
    return cuts_to(lambda: max(number(), number())) and next(numbers) == K + 1


@case
def constant_under_autocast():
    @constant
    def count():
        return K if torch.is_autocast_enabled("cpu") else 2

    return cuts_to(torch.autocast("cpu")(lambda: count()))


@case
def constant_that_is_not_reached():
    numbers = itertools.count(2)
    count = constant(lambda: next(numbers))
    cut = apart(lambda x: x[: count() if len(x) > 4 else 3])
    return gives(cut, X[:K], torch.arange(7.0 - K), dynamic=True) and next(numbers) == 5 - K


@case
def flag_that_a_constant_sets():
    backend = type("Backend", (), {})()
    backend.is_fast, wanted = False, os.environ.get

    @constant
    def probe():
        backend.is_fast = wanted("ONLY_3") is not None
        return 2

    return cuts_to(lambda: probe() + backend.is_fast)


@refused
def attribute_that_a_constant_adds():
    backend = type("Backend", (), {})()
    vars(backend).update({"is_set": True} if K == 3 else {})
    set_up = constant(lambda: setattr(backend, "is_set", True) or 2)
    return cuts_to(lambda: hasattr(backend, "is_set") + set_up())


@refused
def constant_that_changes_its_argument():
    last = constant(lambda names: {"a": K, "b": 1}[names.pop()])
    return cuts_to(lambda: last(["b", "a"]))


@refused
def constant_with_no_cache_of_autocast():
    count = constant(lambda: K + torch.is_autocast_cache_enabled())
    return cuts_to(torch.autocast("cpu", cache_enabled=False)(lambda: count()))


@refused
def constant_in_a_context_that_is_not_listed():
    count = constant(lambda: K + torch._C._autograd._saved_tensors_hooks_is_enabled())

    def inside():
        with torch.autograd.graph.disable_saved_tensors_hooks("off"):
            return count()

    return cuts_to(inside)


@refused
def constant_that_asks_the_tracer():
    count = constant(lambda: K * bool(torch._guards.TracingContext.get().fake_mode.shape_env))
    return cuts_to(lambda: count())


@case
def formula_that_reads_what_a_constant_sets():
    @torch.library.custom_op("cases::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    factors, wanted = [2], itertools.repeat(K)
    slope.register_fake(torch.empty_like)
    slope.register_autograd(lambda _, gradient: gradient * factors[0])
    set_up = constant(lambda: factors.insert(0, next(wanted)) or factors.pop() * 0)
    x = X.clone().requires_grad_()
    torch.compile(lambda x: slope(x)[set_up() :])(x).sum().backward()
    return x.grad[0].item() == K


@case
def constant_after_an_operator():
    @torch.library.custom_op("cases::first", mutates_args=())
    def first(x: torch.Tensor) -> torch.Tensor:
        return x[:K].clone()

    first.register_fake(lambda x: x.new_empty(K))
    numbers = itertools.count(K)
    count = constant(lambda _: next(numbers))
    return gives(lambda x: x[: count(len(first(x)))], X[:K])


@case
def constant_that_takes_a_nan():
    numbers = itertools.count(K)
    count = constant(lambda _: next(numbers))
    return cuts_to(lambda: count(float("nan")))


@refused
def result_that_another_constant_changes():
    names = dict.fromkeys("abc"[:K])
    every, add = constant(lambda: names), constant(lambda: len(operator.ior(names, {"c": 0})) * 0)
    return cuts_to(lambda: len(every()) + add())


@refused
def result_that_the_same_constant_changes():
    names, steps = {}, iter([dict.fromkeys("ab"), dict.fromkeys("abc")])
    grown = constant(lambda: operator.ior(names, next(steps)))
    return gives(lambda x: (x[: len(grown())], grown())[0], X[:2])


@case
def constant_that_raises_once():
    numbers = itertools.count(3 - K)
    count = constant(lambda: K // next(numbers))
    return raises(Exception, lambda: cuts_to(lambda: count())) == (K == 3)


@case
def constant_that_starts_to_draw():
    numbers = itertools.count()
    draw = constant(lambda: K - 2 and next(numbers) + random.random() + torch.rand(()).item())

    def seeded(function):
        random.seed(0), torch.manual_seed(0)
        return function(X)[1:]

    drawn = seeded(torch.compile(lambda x: (x[1:], draw() + 1, draw() + 1)))
    numbers = itertools.count()
    return drawn == seeded(lambda x: (x, draw() + 1, draw() + 1))
