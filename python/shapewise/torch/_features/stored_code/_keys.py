"""Keeps PyTorch's own caches from serving what a host with empty ones would build differently.

AOTAutograd's key is Dynamo's graph, which does not show shared storage, the choice of attention
kernel, a decomposition or a gradient formula. So its cache is passed over, and it traces each
graph. Inductor's key is the ATen graph that comes of that, and here it gets what it lacks.
"""

import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from .... import _log
from ..._fingerprint import long_digest
from ..._pytorch import (
    aten,
    extensions,
    host,
    patching,
    products,
    ranks,
    replacements,
    state,
    tables,
)
from ..._pytorch.operators import is_custom, runs_its_body
from ..._pytorch.patching import Original
from . import _products, _surroundings
from ._cache import warn_of_unloadable
from ._describe import Describer
from ._named_operators import has_own_rule
from ._reach import Reach
from ._reasons import NotStorable


class Graphs:
    """What the graphs do that this thread gives to Inductor from now on."""

    def __init__(self) -> None:
        self.has_writer = False
        #: What `aten.groups` has found.
        self.groups: set[str] = set()
        #: A custom operator whose body has been run on constants on the way there.
        self.body: Any = None
        #: The custom operators that have been run on fake tensors, or have reached Inductor.
        self.operators: set[Any] = set()
        _thread.graphs.add(self)


class _Keyed(NamedTuple):
    """A graph that Inductor has made a key for, and whose passes then change it in place."""

    module: "weakref.ref[Any]"
    operators: set[Any]
    surroundings: Reach
    meets_added_code: bool

    def require_covered(self) -> None:
        """A pass with a `uuid()` may find an operator in any way, and does not answer for it."""
        covered, module = self.surroundings.operators, self.module()
        for it in (called := aten.operators(module) if module is not None else set()):
            if state.family_of(it) not in covered and has_own_rule(it, called):
                raise NotStorable(f"a pass puts {it} into it, and does not spell out its name")
        if self.meets_added_code:
            now = _surroundings.of_aten_graph(self.operators, extensions.found())
            if now.digest != self.surroundings.digest:
                raise NotStorable("code that the program has added changes what it reads")


class _Thread(threading.local):
    # The key that AOTAutograd has made for a graph, and is about to look up.
    key: str | None = None
    latest: "_Keyed | None" = None

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[Graphs] = weakref.WeakSet()


_thread = _Thread()
_reuses_code = False


def follow(*, reuses_code: bool) -> None:
    """Holds until the next frame, so also for a backward pass that is compiled later."""
    global _reuses_code
    _reuses_code = reuses_code
    if reuses_code:
        patching.turn_on(patching.Feature.STORED_GRAPHS)


def of_compiler(options: Mapping[str, Any]) -> dict[str, str]:
    """The settings and additions that bear on a graph once it is traced, by a message's names."""
    of_tracer = {"the hooks on all modules", *(title for title, _ in replacements.tracer_patches())}
    settings = _surroundings.settings({}, options).items()
    return {k: v for k, v in settings if not (k in of_tracer or k.startswith("torch._dynamo."))}


def note_key(made: tuple[str, Any], /, *_: Any, **__: Any) -> None:
    _thread.key = made[0]


def note_body(_: Any, target: Any, __: Any, args: Any, kwargs: Any) -> None:
    """For each call on fake tensors that their cache does not answer."""
    is_others = bool(_thread.graphs) and target.namespace not in ("aten", "prim")
    if is_others and is_custom(target):
        for graphs in _thread.graphs:
            graphs.operators.add(target)
            graphs.body = target if runs_its_body(args, kwargs) else graphs.body


def skip_read(original: Original, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """A program may still load an entry that it names itself, as `standalone_compile` does."""
    is_of_compile, _thread.key = key == _thread.key, None
    return None if is_of_compile and _reuses_code else original(key, *args, **kwargs)


def skip_write(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Each trace would add a file that nothing reads."""
    return None if products.is_saving() and _reuses_code else original(*args, **kwargs)


def allow_branches(original: Original, operator: Any) -> Any:
    """Inductor caches no graph with these, although its key covers their subgraphs."""
    is_branch = state.shipped_name(operator) in ("cond", "while_loop")
    return original(operator) or (_reuses_code and is_branch)


def describe_mesh(original: Original, pickler: Any, value: Any) -> Any:
    """Inductor's key has all of a mesh's attributes, and one is a hash that differs by process."""
    mesh = aten.real_object(value)
    if not (_reuses_code and ranks.is_mesh(mesh)):
        return original(pickler, value)
    return str, (ranks.facts(mesh),)


def widen(original: Original, module: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    key, lines = original(module, inputs, *args, **kwargs)
    if not _reuses_code:
        return key, lines
    try:
        groups, operators = aten.groups(module), aten.operators(module)
        for graphs in _thread.graphs:
            graphs.has_writer |= aten.writes_to_inputs()
            graphs.groups.update(groups)
            graphs.operators.update(filter(is_custom, operators))
        if state.skips_data():
            raise NotStorable("it is called under skip_data()")
        if aten.holds_programs_memory(module):
            raise NotStorable("it has a constant that the program can still change")
        if aten.calls_a_function(module):
            raise NotStorable("it calls a Python function in the place of an operator")
        added = [*extensions.found()]
        adds_code = _surroundings.adds_code({}, added)
        surroundings = _surroundings.of_aten_graph(operators, added)
        is_read = adds_code or _surroundings.adds_rules(operators)
        _thread.latest = _Keyed(weakref.ref(module), operators, surroundings, is_read)
        parts = [surroundings.digest]
        if is_read:
            parts += (_surroundings.of_held(aten.added_objects(module)), *aten.side_notes(module))
        parts.append(_surroundings.of_operators(operators, may_change_calls=adds_code))
        parts += aten.facts(module, inputs, sees_offsets=is_read)
        parts.append(Describer().exactly(aten.annotations(module)))
        parts += (table.digest for table in tables.current())
        parts.append(repr(host.processor()) if aten.computes_on_cpu(module) else "")
        if groups:
            given = filter(ranks.is_group, map(aten.real_object, inputs))
            parts.append(ranks.facts(*groups, *given))
    except Exception as error:
        # A key that lacks any of this must not be used.
        if not isinstance(error, NotStorable):
            _log.warn_of(error, "a graph got no key, which costs a compile", kind="no key")
        _log.logger.info("Inductor does not cache a graph: %s", error)
        raise products.refusal_to_cache(str(error)) from error
    return key + long_digest(parts), lines


def save_unless_changed(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A pattern or a lowering may write to what it can reach, and on a hit it would not."""
    if _reuses_code and _thread.latest is not None:
        try:
            _thread.latest.require_covered()
        except NotStorable as reason:
            products.note_unsaved(str(reason))
            return None
    return original(*args, **kwargs)


def look_up(original: Original, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """On a miss, another process may have stored the entry since, or be building it."""
    while (found := _look_up(original, key, *args, **kwargs))[0] is None:
        if not _products.fetch_lacking(key):
            break
    return found


def _look_up(original: Original, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """An entry of the store's that fails to load is a miss, where Inductor would fail the call."""
    try:
        found = original(key, *args, **kwargs)
    except Exception as error:
        if not _products.note_unloadable(key):
            raise
        warn_of_unloadable(error)
        return None, {}
    is_useless = _reuses_code and found[0] is not None and products.lacks_a_kernel(found[0])
    return (None, {}) if is_useless else found
