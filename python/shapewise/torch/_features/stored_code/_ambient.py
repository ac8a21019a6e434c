"""What untraced code may ask of the process, going by the names that the code uses."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator

import sympy
import torch

from ..._pytorch import aten, attributes, configuration, ranks
from ..._pytorch.modes import Modes
from . import _listed, _spelling

_DRAWS = re.compile(
    r"rand(n|int|perm)?(_like)?|(\w+_)?(normal|uniform|bernoulli|multinomial|random|exponential)_?"
    r"|(poisson|binomial|cauchy|geometric|orthogonal|rrelu|gumbel_softmax)_?|_standard_gamma"
    r"|(normal|rrelu_with_noise)_functional|inductor_(seeds?|rand\w+)|philox_rand|_uniform_helper"
)
# A pass names these to find their nodes, too.
_DRAWS_WITHIN = re.compile("dropout|attention|fractional|rrelu|dirichlet|lstm|gru|rnn")
# Beside ATen's factories.
_MAKES_A_TENSOR = re.compile(r"(ones|zeros|empty|full)_\w+|(as_)?[tT]ensor|asarray|from_numpy")
_COLLECTIVE = re.compile("all_(reduce|gather|to_all)|reduce_scatter|broadcast$|permute_tensor")
_OF_MODES = re.compile(
    r"backends|warn|(is_|get_)?(autocast|inference_mode)\w*|\w+_grad_enabled|(no|enable)_grad"
)
_OF_RANKS = re.compile("get_.*(rank|world_size)|^(WORLD|get_backend)$")
_START_OF_A_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+_")


@dataclasses.dataclass
class Mentions:
    names: set[str] = dataclasses.field(default_factory=set)
    # Those in the program's own code.
    programs: set[str] = dataclasses.field(default_factory=set)
    # Those of the attributes that it uses, other than a module's.
    attributes: set[str] = dataclasses.field(default_factory=set)
    # The texts that it can reach, and the names of the functions and operators of others.
    texts: set[str] = dataclasses.field(default_factory=set)
    called: set[str] = dataclasses.field(default_factory=set)
    # Whether it may ask if two equal values are one object.
    tells_copies_apart: bool = False
    # How the names start of the variables that are read, in upper case.
    starts: set[str] = dataclasses.field(default_factory=set)

    @property
    def looked_up(self) -> set[str]:
        """The names by which the program's code may get an attribute or an item."""
        return self.programs | self.texts | self.called if self.programs else set()

    def unlisted(self, *, has_logger: bool) -> Iterator[str]:
        """What the program's code may read, and no walk describes."""
        used = self.programs | self.called
        yield from _listed.unlisted_among(self.attributes, has_logger=has_logger)
        if name := min(attributes.set_on_own_namespaces(self.looked_up), default=None):
            yield f"the attribute {name}"
        if "from_file" in used:
            yield "a file"
        if "_has_same_storage_numel" in used:
            yield "the size of a storage"
        if any(map(aten.HINTS.fullmatch, self.looked_up)):
            yield "the example of a dynamic size"

    def beyond_the_graph(self) -> str | None:
        """What a pass may go by that a graph's key lacks."""
        used = self.programs | self.called
        has_tensors = any(_MAKES_A_TENSOR.fullmatch(it) or aten.is_factory(it) for it in used)
        if any(map(_DRAWS.fullmatch, used)) or (has_tensors and self._may_draw()):
            return "PyTorch's random generator"
        if has_tensors and any(map(_COLLECTIVE.match, used)):
            return "the tensors of other ranks"
        if name := min(attributes.set_on_inductors_classes(self.attributes), default=None):
            return f"the attribute {name}"
        if self.names & aten.REAL_INPUTS:
            return "the real inputs of the call"
        has_origins = self.looked_up & aten.ORIGINS or _spelling.ALL_NOTES in self.attributes
        return "where a node came from" if has_origins else None

    def asks_for_identity(self) -> bool:
        return self.tells_copies_apart or not self.called.isdisjoint({"is_", "is_not", "id"})

    def makes_constants(self) -> bool:
        """An operator on fake tensors that stand for constants gets real results."""
        return not {"tensor", "as_tensor"}.isdisjoint(self.programs | self.called)

    def _may_draw(self) -> bool:
        used = self.programs | self.called
        return any(_DRAWS.fullmatch(it) or _DRAWS_WITHIN.search(it) for it in used)

    def answers(self, has_lookups: bool) -> Iterator[str]:
        """`has_lookups` is for a module with a `__getattr__`, which often stands for the
        variables of the same names."""
        if any(map(_OF_RANKS.search, self.names)):
            yield repr(ranks.process_groups(with_rank=True))
        # Not every key holds these.
        yield from configuration.named(self.looked_up)
        if any(map(_OF_MODES.fullmatch, self.looked_up)):
            yield repr([*configuration.tracer_settings(), Modes.now()])
        if "is_initialized" in self.names:
            yield str(ranks.process_groups(with_rank=False) is None)
        if self.programs:
            yield from attributes.own_overloads(self.looked_up)
            yield repr(torch._tensor_str.PRINT_OPTS)
            # It decides the order of a set of texts.
            yield os.environ.get("PYTHONHASHSEED", "")
            yield repr(sorted(vars(sympy.core.parameters.global_parameters).items()))
        if self.programs and any(it.startswith("numpy") for it in self.names):
            yield repr(
                (numpy := sys.modules.get("numpy")) and (numpy.geterr(), numpy.get_printoptions())
            )
        if "get_num_threads" in self.looked_up:
            yield str(torch.get_num_threads())
        if has_lookups or self.names & {"environ", "getenv"}:
            starts = (*self.starts, *filter(_START_OF_A_VARIABLE.fullmatch, self.names))
            named = (it for it in os.environ if it in self.names or it.upper().startswith(starts))
            yield from (f"{it}={os.environ[it]}" for it in sorted(named))
        if self.names & {"argv", "parse_args", "parse_known_args"}:
            yield from sys.argv[1:]
