"""Makes a request for the worker out of a traced graph, or says why the graph cannot travel."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .... import _log
from ..._model import sites
from ..._pytorch import (
    backend,
    extensions,
    layers,
    replacements,
    scene,
    shipping,
    state,
    uncompiled,
    writes,
)
from ..._pytorch.shipping import CannotTravel
from .. import stored_code
from ._messages import Request


class Surroundings(NamedTuple):
    scene: scene.Scene
    options: dict[str, Any]
    # The modules of installed packages that have added to the compiler.
    modules: list[str]
    # What the worker must have once it has imported those and set the scene.
    summary: dict[str, str]


def summary(options: Mapping[str, Any]) -> dict[str, str]:
    return scene.summary() | stored_code.of_compiler(options)


def make(
    module: Any,
    inputs: Sequence[Any],
    inductor: backend.Inductor,
    buckets: tuple[int, int] | None = None,
) -> tuple[Request, shipping.Symbols]:
    try:
        if obstacle := _obstacle(module, inductor):
            raise CannotTravel(obstacle)
        here = scene.Scene.here(), inductor.options, _modules(), summary(inductor.options)
        surroundings = shipping.dumps(Surroundings(*here))
        graph, symbols = shipping.pack(module, inputs)
    except CannotTravel:
        raise
    except stored_code.NotStorable as reason:
        raise CannotTravel(str(reason)) from reason
    except Exception as error:
        _log.logger.debug("a graph could not be packed", exc_info=error)
        raise CannotTravel(f"its graph could not be packed ({type(error).__name__})") from error
    return Request(graph, surroundings, buckets), symbols


def _obstacle(module: Any, inductor: backend.Inductor) -> str | None:
    if backend.is_freezing(inductor):
        return "freezing compiles its weights in"
    if foreign := stored_code.foreign_part(module):
        return foreign[0]
    for node in sites.calls(module):
        name = sites.name(node.target)
        if "c10d" in name or name.startswith("torch.distributed"):
            return "its graph has collectives, which need the job's process groups"
        if state.is_operator(node.target) and (own := state.foreign_operator(node.target)):
            return f"its graph calls {own}, which only this process has registered"
    tensors = [it for it in sites.examples(module) if backend.is_plain_tensor(it)]
    if writes.may_write_to_shared_storage(module, tensors):
        return "it writes to inputs that share storage"
    return uncompiled.obstacle_to(module, needs_grad=sites.needs_grad(module))


def _modules() -> list[str]:
    added = [(it.title, it.value) for it in extensions.found() if not _is_custom(it.operator)]
    modules = set()
    for title, value in (*added, *replacements.patches(), *replacements.compiler_patches()):
        for part in value if type(value) in (list, tuple) else [value]:
            if replacements.holds_program_code(part):
                raise CannotTravel(f"{title} is the program's own")
            name = getattr(part, "__globals__", {}).get("__name__") or type(part).__module__
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and name != "__main__" and not layers.is_of_program(file):
                modules.add(name)
    return sorted(modules)


def _is_custom(operator: Any) -> bool:
    return bool(state.is_operator(operator) and state.foreign_operator(operator))
