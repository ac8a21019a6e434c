"""Pairs of values that differ in one respect: `make(text, 0)` and `make(text, 1)`.

`python paired_values.py argument|default` stores a function for each use of the first value that
tells the two apart, and calls it with the second. It prints the uses for which stored code gave
what tracing does not.
"""

import importlib
import json
import re
import sys

import numpy as np
import torch

MODULES = """
    abc array collections contextvars dataclasses datetime decimal enum functools inspect
    itertools logging math operator re threading types typing weakref
"""
PAIRS = """
-0.0 if k else 0.0
float("-nan") if k else float("nan")
complex(float("-nan" if k else "nan"), 0)
complex(0, -0.0) if k else 0j
(0.0, -0.0)[k : k + 1]
[(1, True)[k]]
((1, 1.0)[k],)
{(1, True)[k]: 0}
{(1, 1.0)[k]}
frozenset([(0.0, -0.0)[k]])
{(0.0, -0.0)[k]: 1}
{(1, (1, True)[k]): 0}
range(0, 4 + k, 3)
range(k, k)
slice(k, 3)
slice((1, True)[k], 3)
bytes([k, 1])
bytearray([k, 1])
memoryview(bytes([k, 1]))
array.array("i", [k, 1])
array.array("if"[k], [1])
operator.itemgetter(k)
operator.attrgetter(("real", "imag")[k])
operator.methodcaller(("__neg__", "__abs__")[k])
itertools.repeat(1, k + 1)
itertools.chain([k], [1])
itertools.islice([0, 1, 2], k, 3)
advanced(iter([0, 1, 2]), k)
iter([k, 1])
advanced(iter((0, 1, 2)), k)
iter((k, 1))
advanced(iter(range(3)), k)
reversed([1, k])
advanced(reversed([0, 1, 2]), k)
iter("ab"[k:])
iter({k: 1})
enumerate([1, 2], k)
zip([k], [1])
map(abs, [k])
(i + k for i in range(2))
{k: 1}.keys()
{0: 1, 1: 1}.keys() if k else {1: 1, 0: 1}.keys()
{1: k}.values()
{1: k}.items()
types.MappingProxyType({"a": k})
types.MappingProxyType({"ab"[k]: 1})
collections.deque([1], maxlen=k + 1)
collections.deque([1, k])
collections.defaultdict((int, list)[k])
collections.defaultdict(lambda: k)
collections.Counter("ab"[k:])
collections.ChainMap({"a": k})
collections.OrderedDict(a=k)
given(collections.OrderedDict(), a=k)
collections.UserDict(a=k)
collections.UserList([k])
collections.UserString("ab"[k])
collections.namedtuple("N", "a b", defaults=[k])
collections.namedtuple("N", ("a b", "b a")[k])(1, 2)
collections.namedtuple("NM"[k], "a b")(1, 2)
collections.namedtuple("N", "a b")(k, 2)
re.compile("ab"[k])
re.compile("a", (0, re.I)[k])
re.match("a+", "a" * (k + 1))
(re.I, re.M)[k]
datetime.date(2020, 1, k + 1)
datetime.timedelta(k)
datetime.datetime(2020, 1, 1, fold=k)
datetime.timezone(datetime.timedelta(hours=k))
decimal.Decimal(k)
decimal.Decimal(("1", "1.0")[k])
types.SimpleNamespace(a=k)
types.SimpleNamespace(**{"ab"[k]: 1})
given(threading.local(), a=k)
contextvars.ContextVar("v", default=k)
contextvars.ContextVar("vw"[k], default=1)
weakref.ref(kept(kind(a=k)()))
weakref.ref(kept(kind()()) if k else kind()())
weakref.WeakKeyDictionary({kept(kind()()): k})
weakref.WeakSet([kept(kind()())][:k])
weakref.WeakValueDictionary({"ab"[k]: kept(kind()())})
list[(int, str)[k]]
typing.List[(int, str)[k]]
(int | None, str | None)[k]
(int | str, str | int)[k]
typing.Optional[(int, str)[k]]
typing.Literal[k]
typing.Annotated[int, k]
typing.Annotated[int, given(kind(__repr__=lambda s: "c")(), a=k)]
list[kind(a=k)]
typing.TypeVar("T", bound=(int, str)[k])
typing.NewType("T", (int, str)[k])
typing.TypedDict("T", {"ab"[k]: int})
typing.TypedDict("T", {"a": int}, total=bool(k))
typing.NamedTuple("T", [("a", (int, str)[k])])
ValueError(k)
given(ValueError(), a=k)
(ValueError, KeyError)[k]()
OSError(k, "x")
StopIteration(k)
kind((ValueError, KeyError)[k])
functools.partial(max, k, -1)
functools.partial(dict, a=k)
given(functools.partial(max, 1, 0), a=k)
functools.cache(lambda x=0: k)
functools.lru_cache(maxsize=k + 1)(lambda x=0: 1)
given(functools.cache(lambda x=0: 1), a=k)
functools.cmp_to_key(lambda a, b: k)
property(lambda s: k)
property(lambda s: 1, doc="ab"[k])
staticmethod(lambda x=0: k)
(lambda x=0: k)
(lambda x=k: x)
(lambda *, x=k: x)
given(lambda: 0, a=k)
given(lambda: 0, **{"ab"[k]: 1})
given(lambda: 0, __doc__="ab"[k])
given(lambda: 0, __name__="ab"[k])
given(lambda: 0, __module__="ab"[k])
given(lambda: 0, __annotations__={"a": k})
given(lambda x: 0, __annotations__={"x": (int, str)[k]})
given(lambda *a: 0, __wrapped__=(lambda a: 0, lambda a, b: 0)[k])
given(lambda *a: 0, __signature__=inspect.signature((lambda a: 0, lambda a, b: 0)[k]))
inspect.signature(lambda a=k: 0)
inspect.Parameter("ab"[k], 1)
(lambda a: 0, lambda b: 0)[k].__code__
types.CellType(k)
"ab"[k].upper
[k].copy
[k].count
{"a": k}.get
{0: k}.__getitem__
(k, 1).__getitem__
(k + 1).__add__
{k}.__contains__
given(kind(m=lambda s, x=0: s.a)(), a=k).m
re.compile("ab"[k]).match
given(types.ModuleType("m"), a=k)
given(types.ModuleType("m"), **{"ab"[k]: 1})
types.ModuleType("m", "ab"[k])
given(types.ModuleType("m"), __file__="ab"[k])
given(types.ModuleType("m"), __all__=["ab"[k]])
kind(a=k)
kind(a=k)()
kind(**{"ab"[k]: 1})
kind(**{"ab"[k]: 1})()
kind(__doc__="ab"[k])
kind(__doc__="ab"[k])()
kind(__annotations__={"a": (int, str)[k]})
kind(__annotations__={"a": (int, str)[k]})()
kind(kind(__annotations__={"a": (int, str)[k]}))
given(kind(), __name__="ab"[k])
given(kind(), __name__="ab"[k])()
given(kind(), __name__="ab"[k], __call__=lambda s: 0)()
kind(__slots__=("ab"[k],))
given(kind(__slots__=("a",))(), a=k)
given(kind(__slots__=("a",))(), **({"a": 1} if k else {}))
kind(__match_args__=("ab"[k],), a=1, b=2)()
kind(abc.ABC, **({"a": abc.abstractmethod(lambda s: 0)} if k else {"a": lambda s: 0}))
kind(kind(type, a=k)("B", (), {}))
given(kind()(), a=k)
given(kind()(), **{"ab"[k]: 1})
given(kind()(), **dict.fromkeys(("ab", "ba")[k], 1))
kind(int)(k)
kind(float)(k)
kind(str)("ab"[k])
kind(bytes)([k])
kind(complex)(k)
kind(tuple)([k])
kind(list)([k])
kind(list)([1] * k)
kind(dict)(a=k)
kind(dict)({"ab"[k]: 1})
kind(set)([k])
kind(frozenset)([k])
kind(bytearray)([k])
kind(collections.deque)([k])
kind(collections.deque)([1], k + 1)
kind(collections.defaultdict)((int, list)[k])
kind(collections.OrderedDict)(a=k)
kind(functools.partial)(max, k, -1)
kind(property)(lambda s: k)
kind(types.SimpleNamespace)(a=k)
given(kind(int)(1), a=k)
given(kind(str)("a"), a=k)
given(kind(tuple)([1]), a=k)
given(kind(list)([1]), a=k)
given(kind(frozenset)([1]), a=k)
given(kind(set)([1]), a=k)
given(kind(int, __repr__=lambda s: str(s.a))(1), a=k)
given(kind(__repr__=lambda s: str(s.a))(), a=k)
given(kind(__format__=lambda s, f: str(s.a))(), a=k)
given(kind(__index__=lambda s: s.a)(), a=k)
given(kind(__float__=lambda s: float(s.a))(), a=k)
given(kind(__eq__=lambda s, o: s.a == o, __hash__=lambda s: hash(s.a))(), a=k)
given(kind(__lt__=lambda s, o: s.a < 1, __gt__=lambda s, o: s.a > 0)(), a=k)
given(kind(__len__=lambda s: s.a)(), a=k)
given(kind(__dir__=lambda s: [str(s.a)])(), a=k)
given(kind(__fspath__=lambda s: str(s.a))(), a=k)
kind(__class__=property(lambda s: (int, str)[k]))()
dataclasses.make_dataclass("D", [("a", int, dataclasses.field(default=k))])
dataclasses.make_dataclass("D", [("a", int, dataclasses.field(default=1, metadata={"a": k}))])()
dataclasses.make_dataclass("D", [("a", (int, str)[k], 1)])()
dataclasses.make_dataclass("D", [("a", int, dataclasses.field(default_factory=lambda: k))])
enum.Enum("E", {"a": k}).a
enum.Enum("E", {"a": k})
enum.Enum("E", ("a b", "b a")[k])
enum.Enum("E", {"a": 1, "b": 1 + k}).b
enum.Enum("EF"[k], "a").a
given(enum.Enum("E", "a").a, b=k)
enum.IntEnum("E", {"a": k}).a
enum.Flag("E", "a b c")(3 + 2 * k)
enum.Enum("E", {"a": [k]}).a
enum.Enum("E", {"a": given(kind()(), a=k)}).a
logging.Logger("ab"[k])
logging.Logger("a", 10 + 20 * k)
given(logging.Logger("a"), a=k)
torch.Size([k, 1])
torch.utils._ordered_set.OrderedSet([k, 1 - k])
torch._C._SDPBackend(k)
torch.device("cpu", k)
torch.finfo((torch.half, torch.float)[k])
torch.iinfo((torch.int8, torch.int32)[k])
(torch.per_tensor_affine, torch.per_channel_affine)[k]
torch.autocast("cpu", enabled=bool(k))
torch.autocast("cpu", dtype=(torch.half, torch.bfloat16)[k])
(torch.no_grad(), torch.enable_grad())[k]
torch.inference_mode(bool(k))
(torch.FloatTensor, torch.DoubleTensor)[k]
(torch.ops.aten.add.Tensor, torch.ops.aten.add.Scalar)[k]
(torch.ops.aten.add, torch.ops.aten.sub)[k]
(torch.ops.aten, torch.ops.prims)[k]
(torch.Tag.core, torch.Tag.pointwise)[k]
torch.return_types.max((k, 1))
given(torch.nn.Identity(), **{"ab"[k]: 1})
np.dtype("fd"[k])
np.dtype(("<f4", ">f4")[k])
np.dtype([("ab"[k], "f")])
(np.float32, np.float64)[k]
np.finfo("fd"[k])
np.iinfo("il"[k])
np.str_("ab"[k])
np.datetime64(k, "D")
(np.add, np.subtract)[k]
""".strip().splitlines()
USES = (
    """
repr(it) ; f"{it}" ; "%s" % (it,) ; format(it, "") ; bool(it) ; len(it) ; math.copysign(1, it)
it == first ; it < first ; it in {first} ; "a" in it ; next(it) ; list(it) ; it[0] ; it() ; it(0)
it.a ; hasattr(it, "a") ; list(vars(it)) ; it.__doc__ ; it.__name__ ; type(it).__name__
""".strip()
    .replace("\n", " ; ")
    .split(" ; ")
)
KEPT = []


def kind(base=object, **members):
    return type(base)("Kind", (base,), members | {"__module__": __name__})


def given(value, **attributes):
    for name, it in attributes.items():
        setattr(value, name, it)
    return value


def advanced(iterator, steps):
    for _ in range(steps):
        next(iterator)
    return iterator


def kept(value):
    KEPT.append(value)
    return value


def evaluate(text):
    scope = {it: importlib.import_module(it) for it in MODULES.split()} | {"np": np}
    return eval(compile(text, __file__, "eval"), globals() | scope)


def make(text, k):
    return evaluate(f"lambda k: {text}")(k)


def outcome(function, text, k):
    """Dynamo has no source for a default of an object that the traced code has made."""
    value = make(text, k)
    holder = kind(find=lambda _, kept=(value,): kept[0])
    try:
        result = function(torch.ones(1), value, holder, make(text, 0))[1]
    except Exception:
        return None
    return re.sub("0x[0-9a-f]+", "", repr(result))


def function_of(use, name):
    found = "value" if sys.argv[1] == "argument" else "holder().find()"
    function = evaluate(f"lambda x, value, holder, first: (x, (lambda it: {use})({found}))")
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    return function


def compile_whole(function):
    return torch.compile(function, fullgraph=True, dynamic=False)


def main():
    tried, stale = 0, []
    for text, use in ((text, use) for text in PAIRS for use in USES):
        function = function_of(use, f"stored_{tried}")
        if (expected := outcome(function, text, 1)) == outcome(function, text, 0):
            continue
        tried += 1
        compiled = compile_whole(function)
        if outcome(compiled, text, 0) is not None:
            torch._dynamo.reset_code(function.__code__)
            if (result := outcome(compiled, text, 1)) != expected:
                traced = compile_whole(function_of(use, f"traced_{tried}"))
                stale += [f"{use} of {text}"] * (result != outcome(traced, text, 1))
    print(json.dumps({"tried": tried, "stale": stale}))


if __name__ == "__main__":
    main()
