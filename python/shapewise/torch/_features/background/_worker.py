"""The worker's side: builds each graph that its job sends, as the job itself would have."""

import importlib
from collections.abc import Callable
from typing import Any

from .... import _log
from ...._guest import Line
from ..._pytorch import backend, patching, products, scene, shipping, tables
from ..._pytorch.shipping import CannotTravel
from .. import stored_code
from . import _requests
from ._messages import Answer, Built, CalledOff, Failed, Lacking, Ready, Request


class _CalledOff(BaseException):
    """No handler of PyTorch's or of a patch is to take it for a failure."""


def serve(line: Line) -> None:
    tables.begin_compile()
    tables.current()
    stored_code.prepare_worker()
    patching.turn_on(patching.Feature.HINTS)
    line.send(Ready())
    while True:
        request = line.receive()
        try:
            line.send(_build(request, line))
        except _CalledOff:
            line.send(CalledOff())
        except (CannotTravel, stored_code.NotStorable) as reason:
            line.send(Failed(str(reason)))
        except Exception as error:
            _log.logger.error("a build failed", exc_info=error)
            cause = getattr(error, "inner_exception", error)
            line.send(Failed(f"its build failed in the worker with {type(cause).__name__}"))


def _build(request: Request, line: Line) -> Built:
    if not patching.turn_on(patching.Feature.WHOLE_FILES):
        raise CannotTravel("a worker that is killed could spoil Inductor's cache")
    options = _set_up(shipping.loads(request.scene))
    scene.keep_temporary_files_in(line.scratch)
    compile = backend.Inductor.of(None, options, None).compile
    if request.buckets is not None:
        compile = shipping.cut_for_ddp(compile, request.buckets)
    made: list[tuple[Any, stored_code.Packed]] = []

    def ask(purpose: str, key: str) -> list[bytes]:
        line.send(Lacking(purpose, key))
        answer: Answer = line.receive()
        if answer.is_called_off:
            raise _CalledOff
        return answer.blobs

    def collect(graph: Any, run: Callable[[], Any]) -> Any:
        made.append(stored_code.build_whole(graph, run, ask))
        return made[-1][0]

    with scene.with_caches(), products.surrounding(collect):
        compiled, guards = shipping.compile(request.graph, compile)
    pieces, glue = stored_code.pieces_and_glue(compiled)
    by_code = {id(code): packed for code, packed in made}
    named = {
        name: (by_code[id(code)], is_unwrapped) for name, (code, is_unwrapped) in pieces.items()
    }
    return Built(named, glue, guards, tables.current())


def _set_up(theirs: _requests.Surroundings) -> dict[str, Any]:
    for module in theirs.modules:
        importlib.import_module(module)
    theirs.scene.set_up()
    ours = _requests.summary(theirs.options)
    for title in sorted(ours.keys() | theirs.summary.keys()):
        if ours.get(title) != theirs.summary.get(title):
            raise CannotTravel(f"the worker cannot repeat {title}")
    return theirs.options
