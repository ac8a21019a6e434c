"""The code that a frame calls for its graph: one product, or the pieces of DDP's optimizer."""

import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._native import CodeId
from .._internals import state
from .._site import Site
from ._describe import Doubt
from ._products import Address, Collector, Product


class Piece(NamedTuple):
    address: Address
    # Under `--specialize`: its site, its traits and the environment of its verdicts.
    variants: tuple[Site, Any, str] | None
    is_unwrapped: bool = False


class GraphCode(NamedTuple):
    pieces: dict[str, Piece]
    # The source of a function `forward` that calls the pieces as attributes, if there are several.
    glue: str | None

    @classmethod
    def of(cls, compiled: Any, collector: Collector) -> "GraphCode":
        if (pieces := state.pieces_of(compiled)) is None:
            return cls({"": _piece(compiled, collector)}, None)
        for node in compiled.graph.nodes:
            if node.op not in ("placeholder", "call_module", "output") and (
                node.target is not operator.getitem
            ):
                raise Doubt("DDP's optimizer has left operations between its pieces")
        return cls(
            {name: _piece(it[0], collector, it[1]) for name, it in pieces.items()}, compiled.code
        )

    def load(
        self,
        function: CodeId,
        options: Mapping[str, Any],
        compile_nanos: int,
        retrace: Callable[[], None],
    ) -> Callable[..., Any]:
        loaded = {}
        for name, piece in self.pieces.items():
            product = Product(function, piece.address, options)
            code = product.load()
            if piece.variants is not None:
                from .._specialize._dispatch import specialized
                from .._specialize._variants import Loaded

                site, traits, environment = piece.variants
                variants = Loaded(traits, product, retrace)
                code = specialized(
                    function, site, code, compile_nanos, variants, options, environment
                )
            loaded[name] = _unwrapping(code) if piece.is_unwrapped else code
        if self.glue is None:
            return loaded[""]
        scope: dict[str, Any] = {}
        # Its annotations name modules that are not in this scope.
        exec(f"from __future__ import annotations\n{self.glue}", scope)
        return types.MethodType(scope["forward"], types.SimpleNamespace(**loaded))


def _piece(compiled: Any, collector: Collector, is_unwrapped: bool = False) -> Piece:
    variants = getattr(compiled, "variants", None)
    product = collector.product_of(compiled if variants is None else compiled.generic)
    if product is None:
        raise Doubt(collector.obstacle or "Inductor does not cache its graph")
    described = variants and (compiled.site, variants.traits, compiled.environment)
    return Piece(product.address, described, is_unwrapped)


def _unwrapping(code: Callable[..., Any]) -> Callable[..., Any]:
    def first(*arguments: Any) -> Any:
        outputs = code(*arguments)
        return outputs[0] if isinstance(outputs, tuple | list) else outputs

    return first
