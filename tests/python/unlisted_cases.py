"""Untraced code that is not plain, and so is never stored. A subclass runs that of each case."""

import dataclasses
import functools
import logging
import os
import types
import typing
import warnings
from unittest import mock

import mpmath
import numpy as np
import torch
from subclass_cases import negates_by, restore
from switched import K, X, operator, refused


@refused
def subclasses_that_are_plugins():
    base = type("Plugin", (), {})
    plugins = [type("Plugin", (base,), {}) for _ in range(K)]
    return negates_by(lambda x: x.inner * len(base.__subclasses__()), factor=len(plugins))


@refused
def function_that_dispatches():
    dispatch = functools.singledispatch(restore)
    return negates_by(lambda x: dispatch(x.inner))


@refused
def level_of_a_logger():
    (logger := logging.getLogger("cases.child")).parent.setLevel(K)
    return negates_by(lambda x: x.inner * (3 - logger.isEnabledFor(2)))


@refused
def metadata_of_a_field():
    made = dataclasses.make_dataclass("Made", [("a", int, dataclasses.field(metadata={"k": K}))])
    return negates_by(lambda x: x.inner * dataclasses.fields(made)[0].metadata["k"])


@refused
def documentation_of_a_function():
    def unit():
        pass

    unit.__doc__ = "m" * K
    return negates_by(lambda x: x.inner * len(unit.__doc__))


@refused
def name_that_is_computed():
    settings = types.ModuleType("settings")
    settings.__file__ = __file__
    setattr(settings, f"use_{K}", True)
    suffix = 3
    return negates_by(lambda x: x.inner * (2 + hasattr(settings, f"use_{suffix}")))


@refused
def class_in_an_annotation():
    annotation = list[type("Scaled", (), {"factor": K})]
    return negates_by(lambda x: x.inner * annotation.__args__[0].factor)


@refused
def object_with_native_state():
    error = ValueError(K)
    return negates_by(lambda x: x.inner * error.args[0])


@refused
def state_that_pytorch_keeps():
    torch.__future__.set_swap_module_params_on_conversion(K == 3)
    try:
        return negates_by(
            lambda x: x.inner * (2 + torch.__future__.get_swap_module_params_on_conversion())
        )
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@refused
def file_that_numpy_reads():
    np.save("factor.npy", K)
    return negates_by(lambda x: x.inner * int(np.load("factor.npy")))


@refused
def file_that_pytorch_reads():
    torch.save(K, "factor.pt")
    return negates_by(lambda x: x.inner * torch.load("factor.pt"))


@refused
def hints_of_a_function():
    def factor() -> int if K == 2 else float: ...

    return negates_by(lambda x: x.inner * (2 + (typing.get_type_hints(factor)["return"] is float)))


@refused
def class_of_a_module():
    module = type("Settings", (types.ModuleType,), {"factor": property(lambda _: K)})("settings")
    return negates_by(lambda x: x.inner * module.factor)


@refused
def hook_on_all_modules():
    layer = torch.nn.Identity()
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, it: it * K):
        return negates_by(lambda x: layer(x.inner))


@refused
def attribute_in_a_pattern():
    (module := types.ModuleType("settings")).matched = K

    def rule(x):
        match module:
            case object(matched=factor):
                return x.inner * factor

    return negates_by(rule)


@refused
def tensor_that_is_a_view():
    held = X[:] if K == 3 else X
    return negates_by(lambda x: x.inner * (2 + held._is_view()))


@refused
def logger_that_is_looked_up():
    (find := logging.getLogger)("cases.found").setLevel(K)
    return negates_by(lambda x: x.inner * find("cases.found").level)


@refused
def draw_from_the_real_generator():
    def rule(x):
        with torch.utils._python_dispatch._disable_current_modes():
            factor = int(torch.randint(K, K + 1, ()))
        return x.inner * factor

    return negates_by(rule)


@refused
def evaluation_under_another_name():
    run = eval
    return negates_by(lambda x: x.inner * run("K"))


@refused
def globals_of_a_function():
    return negates_by(lambda x: x.inner * restore.__globals__["K"])


@refused
def getter_in_a_listed_module():
    checks = torch.sparse.check_sparse_tensor_invariants
    with checks(K == 3):
        return negates_by(lambda x: x.inner * (2 + checks.is_enabled()))


@refused
def base_of_an_array():
    first = np.array([0, K])[:1]
    return negates_by(lambda x: x.inner * int(first.base[1]))


@refused
def variable_that_the_compiler_reads():
    with mock.patch.dict(os.environ, OWN_FLAG=str(K - 2)):
        read = torch._inductor.config.get_tristate_env
        return negates_by(lambda x: x.inner * (2 + read("OWN_FLAG")))


@refused
def settings_that_are_copied():
    def rule(x):
        return x.inner * (2 + torch._dynamo.config.get_config_copy()["verbose"])

    with torch._dynamo.config.patch(verbose=K == 3):
        return negates_by(rule)


@refused
def log_that_is_read_under_another_name():
    log = []
    other = log

    def rule(x):
        log.append(1)
        return x.inner * (K if other else 0)

    return negates_by(rule)


@refused
def count_that_the_compile_advances():
    counts = types.SimpleNamespace(calls=0)

    def rule(x):
        counts.calls += 1
        return x.inner * (K if counts.calls else 0)

    return negates_by(rule)


@refused
def dict_behind_its_keys():
    keys = {"factor": K}.keys()
    return negates_by(lambda x: x.inner * keys.mapping["factor"])


@refused
def state_of_a_package_that_pytorch_runs():
    with mpmath.workdps(K):
        return negates_by(lambda x: x.inner * mpmath.mp.dps)


@refused
def cache_around_a_partial():
    cached = functools.cache(functools.partial(lambda: K))
    return negates_by(lambda x: x.inner * cached())


@refused
def filter_that_is_left_behind():
    def rule(x):
        warnings.filterwarnings("ignore", "left behind")
        return x.inner * K

    with warnings.catch_warnings():
        return negates_by(rule)


@refused
def fact_of_the_host():
    return negates_by(lambda x: x.inner * K * bool(torch.backends.cpu.get_cpu_capability()))


@refused
def flag_of_a_backend_that_is_set():
    def rule(x):
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
        return x.inner * K

    return negates_by(rule)


@refused
def variable_whose_name_is_joined():
    return negates_by(lambda x: x.inner * int(os.getenv("A".join(["F", "CTOR"]))))


@refused
def environment_that_is_handed_on():
    def setting(table, name):
        return int(table[f"FAC{name}"])

    return negates_by(lambda x: x.inner * setting(os.environ, "TOR"))


@refused
def cache_around_a_method_of_a_dict():
    table = {"factor": K}
    (cached := functools.cache(table.get))("factor")
    table.clear()
    return negates_by(lambda x: x.inner * cached("factor"))


@refused
def attribute_that_leads_into_the_compiler():
    return negates_by(lambda x: x.inner * K * (x.inner.untyped_storage().nbytes() > 0))


@refused
def method_that_is_taken_from_its_class():
    storage_of = torch.Tensor.untyped_storage
    return negates_by(lambda x: x.inner * K * (storage_of(x.inner).nbytes() > 0))


@refused
def lookup_under_another_name():
    look_up = getattr
    return negates_by(lambda x: x.inner * look_up(restore, "__GLOBALS__".lower())["K"])


@refused
def lookup_of_a_text_that_is_joined():
    end = "als__"
    return negates_by(lambda x: x.inner * getattr(restore, "__glob" + end)["K"])


@refused
def attribute_in_a_template():
    return negates_by(lambda x: x.inner * int("{.__globals__[K]}".format(restore)))  # noqa: UP032


@refused
def operator_that_is_looked_up():
    operator("looked_up", CompositeImplicitAutograd=lambda x: x * K)
    return negates_by(lambda x: torch._library.utils.lookup_op("cases::looked_up")(x.inner))


@refused
def tracer_that_holds_a_table():
    rules = {torch.ops.aten.sin.default: lambda it: it * K}
    trace = torch.fx.experimental.proxy_tensor.make_fx(lambda it: it.sin(), rules)
    return negates_by(lambda x: x.inner * K * callable(trace))


@refused
def variable_whose_name_is_changed():
    name = "tor"
    return negates_by(lambda x: x.inner * int(os.getenv(f"fa.{name}".replace(".", "c").upper())))


@refused
def variable_whose_name_is_a_keyword():
    name = "FACTOR"
    return negates_by(lambda x: x.inner * int(os.getenv(default="1", key=name)))


@refused
def body_that_runs_outside_fake_mode():
    scale = operator("eager", CPU=lambda x: x * K, Meta=torch.empty_like)
    eagerly = torch.utils._python_dispatch._disable_current_modes

    def rule(x):
        with eagerly():
            factor = scale(torch.ones(1)).item()
        return x.inner * factor

    return negates_by(rule)


@refused
def body_that_stands_in_for_a_fake_kernel():
    repeat = operator("repeating", CompositeExplicitAutograd=lambda x: x.repeat(K))
    return negates_by(lambda x: x.inner * (len(repeat(x.inner)) // len(x.inner)))
