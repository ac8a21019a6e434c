"""Stands for an installed package, whose version says nothing of its settings."""

import contextvars
import functools
import os
import time
import types
import weakref

import torch

from . import config, envs

FACTOR = 1
PLUGINS = []
ARRAY, TABLE = None, {}
VARIABLE = contextvars.ContextVar("factor")
PREFIX = "library"


class Owner:
    factor = 1


OWNER = weakref.ref(Owner)


def by_late_import(x):
    from .flags import FACTOR

    return x.inner * FACTOR


def by_late_operator(x):
    from .kernels import quintuple

    return quintuple(x.inner)


def by_lookup(x):
    return x.inner * envs.FACTOR


def by_config(x):
    return x.inner * config.factor


def by_context(x):
    return x.inner * VARIABLE.get()


def ravel(x):
    return x[:FACTOR]


def by_array(x):
    return x.inner * int(ARRAY[0])


def by_large_table(x):
    return x.inner * TABLE["factor"]


def by_prefix(x, name="SCALE"):
    return x.inner * int(os.environ[f"LIBRARY_{name}"])


def by_computed_name(x, name="factor"):
    return x.inner * int(os.environ[f"{PREFIX}_{name}".upper()])


def by_template(x, name="SIZE"):
    return x.inner * int(os.getenv("LIBRARY_{}".format(name)))  # noqa: UP032


def by_weak_reference(x):
    return x.inner * OWNER().factor


def by_file(x):
    with open("factor") as file:
        return x.inner * int(file.read())


def by_marker(x):
    return x.inner * (2 + os.path.exists("marker-3"))


def by_clock(x):
    return x.inner * int(time.time())


def by_kernel(x):
    return torch.ops.cases.of_a_package(x.inner)


def narrow(graph):
    for node in graph.nodes:
        if len(node.args) == 4:
            node.args = (*node.args[:3], FACTOR)


def narrowing(original, module, *args, **kwargs):
    narrow(module.graph)
    return original(module, *args, **kwargs)


@functools.cache
def shared_settings():
    return types.SimpleNamespace(factor=1)


@functools.lru_cache(maxsize=1)
def shared_table():
    return {}


def by_singleton(x):
    return x.inner * shared_settings().factor


def by_bounded_singleton(x):
    return x.inner * shared_table()["factor"]


class Rewriter:
    def handle(self, match, x):
        match.replace_by_example(lambda x: x * 2, [x])


def scaling(original):
    def call_function(interpreter, target, args, kwargs):
        result = original(interpreter, target, args, kwargs)
        return result * FACTOR if target is torch.ravel else result

    return call_function
