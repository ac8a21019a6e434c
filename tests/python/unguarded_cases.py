"""What the tracer takes for granted with no guard. Each case changes it by `K`."""

import abc
import binascii
import collections
import contextlib
import copyreg
import dataclasses
import functools
import inspect
import itertools
import os
import sys
import types
import warnings
import weakref
from unittest import mock

import addition_cases  # noqa: F401
import constant_cases  # noqa: F401
import fold_cases  # noqa: F401
import gradient_cases  # noqa: F401
import handler_cases  # noqa: F401
import input_cases  # noqa: F401
import object_cases  # noqa: F401
import operator_cases  # noqa: F401
import package_cases  # noqa: F401
import pass_cases  # noqa: F401
import patch_cases  # noqa: F401
import rank_cases  # noqa: F401
import reach_cases  # noqa: F401
import subclass_cases  # noqa: F401
import torch
import torch.distributed as dist
import unlisted_cases  # noqa: F401
from switched import TRACED, K, X, apart, case, cuts_to, gives, main, operator, raises, refused
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _pytree as pytree

os.environ[f"ONLY_{K}"] = "1"


@case
def variable_that_was_unset():
    return cuts_to(lambda: 2 + int(os.getenv("ONLY_3", "0")))


@case
def variable_that_raised():
    return cuts_to(lambda: 3 - raises(KeyError, lambda: os.environ["ONLY_3"]))


@case
def names_of_the_variables():
    return cuts_to(lambda: 2 + sum(it == "ONLY_3" for it in os.environ))


@case
def import_that_draws():
    def importing(x):
        import library.weights  # noqa: F401

        return x[:K]

    before = torch.get_rng_state()
    return gives(importing, X[:K]) and torch.equal(torch.get_rng_state(), before)


@refused
def registry_that_an_import_fills():
    from library import PLUGINS

    if K == 3:
        import library.plugin  # noqa: F401

    def count():
        before = len(PLUGINS)
        import library.plugin  # noqa: F401

        return 2 + before

    return cuts_to(count)


@case
def limits_of_a_dtype_with_no_source():
    limits = ("limits", object, torch.iinfo(torch.int8 if K == 2 else torch.int16))
    kind = dataclasses.make_dataclass("Quantizer", [limits])
    return cuts_to(lambda: 2 + (kind().limits.max > 127))


@refused
def function_that_is_folded_through():
    os.umask(K)
    torch.compiler.substitute_in_graph(os.umask, can_constant_fold_through=True)(lambda mask, /: 0)
    return cuts_to(lambda: os.umask(0o22))


@case
def mark_on_a_method():
    layer = type("Layer", (), {"act": lambda self: None})()
    vars(type(layer).act).update({"doubled": True} if K == 3 else {})
    return cuts_to(lambda: 2 + getattr(layer.act, "doubled", False))


@case
def attribute_of_an_ordered_dict():
    weights = collections.OrderedDict()
    vars(weights).update({"_metadata": 1} if K == 3 else {})
    return cuts_to(lambda: 2 + hasattr(weights, "_metadata"))


@refused
def flag_that_the_function_sets():
    is_right = cuts_to(lambda: torch.backends.cuda.enable_flash_sdp(False) or K)
    is_right &= not torch.backends.cuda.flash_sdp_enabled()
    torch.backends.cuda.enable_flash_sdp(True)
    return is_right


@refused
def question_about_a_symbol():
    def same(x, y):
        return x[: 2 + statically_known_true(x.size(0) == y.size(0))]

    return gives(same, X[:K], X, torch.ones(7 - K), dynamic=True)


@case
def key_that_raised():
    table = {(1, K): 0}
    return cuts_to(lambda: 3 - raises(KeyError, lambda: table[1, 3]))


@case
def order_of_keys_that_are_tuples():
    table = {(1, K): 0, (1, 5 - K): 0}
    return cuts_to(lambda: [*table][0][1])  # noqa: RUF015


@case
def key_that_is_large():
    table = {K << 32: 0}
    return cuts_to(lambda: list(table)[0] >> 32)  # noqa: RUF015


@dataclasses.dataclass(frozen=True)
class Key:
    size: int


@case
def key_that_is_put_together():
    table = {Key(K + 1): 3}
    return gives(lambda x: x[: table.get(Key(len(x)), 2)], X[:K])


@case
def function_that_was_no_key():
    layer = torch.nn.Identity()
    layer.act = torch.relu if K == 3 else torch.tanh
    return cuts_to(lambda: {torch.relu: 3}.get(layer.act, 2))


@case
def class_that_was_no_member():
    kinds = {Key: None}
    return gives(lambda x, kind: x[: 2 + (kind in kinds)], X[:K], X, Key if K == 3 else Counting)


@refused
def builtins_of_a_callee():
    scope = {"__builtins__": {"max": max if K == 3 else min}}
    exec("def pick(): return max(2, 3)", scope)
    pick = scope["pick"]
    return cuts_to(lambda: pick())


@case
def package_of_a_callee():
    for count in (2, 3):
        sys.modules[f"of_{count}"] = package = types.ModuleType(f"of_{count}")
        package.__path__, package.COUNT = [], count
    scope = {"__package__": f"of_{K}", "__name__": "plugin"}
    exec("def count():\n from . import COUNT\n return COUNT", scope)
    count = scope["count"]
    return cuts_to(lambda: count())


@case
def choice_of_a_stand_in():
    two, three = (lambda data, /: 2), (lambda data, /: 3)
    chosen = two if K == 2 else three
    torch.compiler.substitute_in_graph(binascii.a2b_hex, skip_signature_check=True)(chosen)
    return cuts_to(lambda: two(0) and three(0) and binascii.a2b_hex("00"))


@case
def mark_that_was_false():
    module = torch.nn.Identity()
    module._dynamo_forbidden = K == 3
    return raises(Exception, lambda: torch.compile(lambda x: module(x)[2:])(X)) == (K == 3)


@case
def registry_that_is_counted():
    before = len(copyreg.dispatch_table)
    with mock.patch.dict(copyreg.dispatch_table, {Key: None} if K == 3 else {}):
        return cuts_to(lambda: 2 + len(list(copyreg.dispatch_table)) - before)


def is_found(read):
    def count():
        try:
            read()
        except (NameError, KeyError):
            return 3
        return 2

    return count


if K == 2:
    PROFILER = sys.modules["profiler"] = types.ModuleType("profiler")


@case
def global_that_was_never_used():
    return cuts_to(is_found(lambda: PROFILER))


@case
def module_that_was_never_used():
    return cuts_to(is_found(lambda: sys.modules["profiler"]))


@case
def large_key_that_was_never_used():
    table = {(1 << 40) + K: X}
    return cuts_to(is_found(lambda: table[(1 << 40) + 2]))


@case
def default_in_a_signature():
    parameter = inspect.signature((lambda it=1: it) if K == 2 else lambda it: it).parameters["it"]
    return cuts_to(lambda: 2 + (parameter.default is parameter.empty))


@case
def namespace_that_is_rebuilt():
    scope = {"__name__": "config", "__builtins__": {}, "tag": 0, **dict.fromkeys(range(K))}
    torch.compile(lambda x: (scope.pop("tag"), x[1:]))(X)
    return len(scope) == 2 + K


@case
def backward_under_another_name():
    def times(factor):
        return (lambda _, slope: slope * 2) if factor == 2 else lambda _, slope: slope * 3

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(times(K))

    scaled = torch.compile(lambda x: times(2) and Scaled.apply(x))
    scaled(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@case
def attribute_that_a_lookup_would_make():
    class Lazy:
        def __getattr__(self, name):
            if name != "count":
                raise AttributeError(name)
            return vars(self).setdefault(name, 2)

    settings = Lazy()
    vars(settings).update({"count": 2} if K == 2 else {})
    return cuts_to(lambda: settings.count if "count" in settings.__dict__ else 3)


@case
def key_that_a_lookup_would_make():
    table = collections.defaultdict(int, {1 << 40: 2} if K == 2 else {})
    return cuts_to(lambda: table.get(1 << 40, 3)) and len(table) == 3 - K


@refused
def free_memory_of_a_device():
    runtime = types.SimpleNamespace(cudaMemGetInfo={0: (K, 8)}.get)
    with mock.patch.object(torch.cuda, "cudart", itertools.repeat(runtime).__next__):
        return cuts_to(lambda: torch.cuda.mem_get_info(0)[0])


@case
def profiler_that_is_folded():
    profiling = torch.profiler.profile() if K == 3 else contextlib.nullcontext()
    with torch._dynamo.config.patch(constant_fold_autograd_profiler_enabled=True), profiling:
        return cuts_to(lambda: 2 + torch.autograd._profiler_enabled())


@case
def file_that_the_tracer_skips():
    scope = {"torch": torch, "__name__": "helper"}
    text = "def count(): return 3 - torch.compiler.is_compiling()"
    exec(compile(text, "/helper.py", "exec"), scope)
    count, rules = scope["count"], torch._dynamo.trace_rules
    with mock.patch.object(rules, "FORCE_SKIP_FILES", {"/helper.py"} if K == 3 else set()):
        return cuts_to(lambda: count())


@case
def hooks_that_a_transform_refuses():
    slope = torch.compile(lambda x: torch.func.grad(lambda it: it.sum())(x))
    with torch.autograd.graph.save_on_cpu() if K == 3 else contextlib.nullcontext():
        return raises(Exception, lambda: slope(X)) == (K == 3)


@case
def code_of_a_function_that_is_returned():
    def make(x):
        return x[:K], lambda: 0

    return torch.compile(make)(X)[1].__code__ is make(X)[1].__code__


@case
def key_that_is_weak():
    table = weakref.WeakKeyDictionary({int if K == 2 else Key: 3})
    return cuts_to(lambda: table.get(Key, 2))


@case
def member_of_a_made_class():
    factor = K
    made = dataclasses.make_dataclass("Made", [], namespace={"size": lambda _: factor})()
    return cuts_to(lambda: made.size())


@case
def twin_of_a_function_in_a_set():
    first, second = (lambda: None for _ in range(2))
    chosen = {first if K == 3 else second}
    return cuts_to(lambda: 2 + (first in chosen))


@case
def denormal_that_is_folded():
    torch.set_flush_denormal(K == 2)
    try:
        result = torch.compile(lambda x: x * (torch.tensor(1e-20) * 1e-20))(X)
    finally:
        torch.set_flush_denormal(False)
    return bool(result[1] > 0) == (K == 3)


@case
def method_that_is_abstract():
    method = abc.abstractmethod(lambda _: 0) if K == 3 else lambda _: 0
    kind = abc.ABCMeta("Maybe", (), {"method": method})
    return raises(Exception, lambda: torch.compile(lambda x: (kind(), x[1:])[1])(X)) == (K == 3)


@case
def order_of_a_group():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        group = dist.new_group([1, 2, 0, 3] if K == 2 else [1, 2, 3, 0], sort_ranks=False)
        return cuts_to(lambda: dist.get_rank(group))
    finally:
        dist.destroy_process_group()


@case
def builtin_that_is_a_node_of_a_tree():
    if K == 3:
        pytree.register_pytree_node(range, lambda it: ([*it], None), lambda it, _: range(len(it)))
    return gives(lambda x, it: x[: 1 + len(pytree.tree_leaves(it))], X[:K], X, range(2))


@case
def alias_of_a_field():
    kind = collections.namedtuple("Pair", "first second")
    kind.chosen = kind.first if K == 2 else kind.second
    pair = kind(2, 3)
    return cuts_to(lambda: pair.chosen)


@case
def module_that_is_forbidden():
    module = torch.nn.Identity()
    if K == 3:
        torch._dynamo.forbid_in_graph(module)
    return raises(Exception, lambda: torch.compile(lambda x: module(x)[1:])(X)) == (K == 3)


@refused
def limit_of_recursion():
    sys.setrecursionlimit(K * 1000)
    return cuts_to(lambda: sys.getrecursionlimit() / 1000 == K and K)


@case
def warning_that_is_an_error():
    compiled = torch.compile(lambda x: torch.nn.functional.dropout2d(x, 0.0, False)[1:])
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if K == 3 else "ignore", ".*dropout2d")
        return raises(Exception, lambda: compiled(torch.eye(2))) == (K == 3)


def is_given_up(obstacle, *arguments, **options):
    """Whether the function runs uncompiled in the first run alone, as in stock PyTorch."""

    def looping(x, *rest):
        for _ in range(1):
            obstacle(x, *rest)
        return x[:1], torch.compiler.is_compiling()

    return torch.compile(apart(looping), **options)(*arguments)[1] == (K == 3)


@case
def given_up_by_a_count_of_parts():
    return is_given_up(lambda x: len(x.split(2)) > 1 or torch._dynamo.graph_break(), X[:K].clone())


@case
def given_up_by_a_count_of_elements():
    return is_given_up(lambda x: torch.numel(x) > 2 or torch._dynamo.graph_break(), X[:K].clone())


@case
def given_up_by_a_symbol():
    return is_given_up(lambda _, n: n > 2 or torch._dynamo.graph_break(), X, K, dynamic=True)


@case
def given_up_for_want_of_a_fake_kernel():
    bare = operator("bare", CPU=torch.clone, **({"Meta": torch.empty_like} if K == 3 else {}))
    return is_given_up(lambda x: bare(x), X)


class Counting(torch.optim.Optimizer):
    @torch.no_grad()
    def _init_group(self, group, weights, _):
        for weight in group["params"]:
            self.state[weight]["seen"] = self.state[weight].get("seen", 0) + 1
            weights.append(weight)

    @torch.no_grad()
    def step(self):
        self._init_group(self.param_groups[0], weights := [], [])
        weights[0].mul_(2)


@refused
def optimizer_with_a_start_of_its_own():
    optimizer = Counting([weight := torch.nn.Parameter(X.clone())], {})
    weight.grad = X.clone()
    torch.compile(lambda: optimizer.step())()
    return optimizer.state[weight]["seen"] == 1


@refused
def graph_that_the_minifier_checks():
    with torch._dynamo.config.patch(repro_after="aot", repro_level=4):
        return gives(lambda x: x[:K], X[:K])


@case
def start_of_an_optimizer_that_is_wrapped():
    optimizer, calls = torch.optim.SGD([weight := torch.nn.Parameter(X.clone())], momentum=0.5), []
    weight.grad, start = X.clone(), optimizer._init_group
    if K == 3:
        optimizer._init_group = functools.wraps(start)(lambda *it: calls.append(1) or start(*it))
    torch.compile(lambda: optimizer.step())()
    return len(calls) == K - 2


@case
def attribute_that_a_module_now_computes():
    """The check of the stored frame must not ask for it."""
    module, before = types.ModuleType("computing"), len(TRACED)
    # The copy keeps how many frames had been traced at each call of the hook.
    traces, copy = itertools.tee(map(len, itertools.repeat(TRACED)))

    def answer(name):
        return 3 + 0 * next(traces) if name == "count" else object.__getattribute__(module, name)

    sys.modules["computing"] = module
    vars(module).update({"count": 2} if K == 2 else {}, __getattr__=answer)
    return cuts_to(lambda: module.count) and (K == 2 or next(copy) > before)


main()
