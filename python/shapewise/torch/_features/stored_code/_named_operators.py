"""What an operator leads to, when code that is not traced names it: its kernels and its rules."""

from collections.abc import Collection, Iterator
from typing import Any

from torch.utils._pytree import tree_leaves

from ..._pytorch import declarations, extensions, layers, state
from ..._pytorch.declarations import Hidden
from ..._pytorch.extensions import Extension
from . import _additions
from ._authors import Author, Trust


class NamedOperators:
    """Those that one walk meets."""

    def __init__(self, trust: Trust, differentiates: bool, sampled: Collection[Any]) -> None:
        self._trust, self._differentiates, self._sampled = trust, differentiates, sampled
        #: The program's rules for them, and what stands for the kernels that cannot be read.
        self.rules: list[Any] = []
        #: The custom ones that were met other than by way of a package.
        self.bodies: list[Any] = []
        self.families: set[Any] = set()

    def contents(self, operator: Any) -> Iterator[Any]:
        self.families.add(state.family_of(operator))
        composite, is_packages = "CompositeImplicitAutograd", self._trust.author is Author.PACKAGE
        is_sampled = not self._differentiates and state.is_custom_operator(operator)
        is_sampled = is_sampled and all(it in self._sampled for it in state.overloads(operator))
        # A kernel may call it in a branch that the sample has not taken.
        has_gradient = self._differentiates or (bool(self._sampled) and not is_sampled)
        keys = (*[composite] * (not is_sampled), *_gradient_keys(operator) * has_gradient)
        rules = extensions.rules_of(operator) if state.is_custom_operator(operator) else []
        if state.hides_traced_kernel(operator, keys):
            # A package's version stands for C++, and a decomposition for a composite kernel.
            hidden = state.keys_with_python_kernels(operator) & {*keys}
            hidden -= {composite} if any(it.shows_in_aten for it in rules) else set()
            if hidden or not is_packages:
                self._leave_out(f"a kernel of {operator} does")
        if layers.is_added(operator):
            # It is of a higher order, and may have rules in any of the compiler's tables.
            yield state.python_kernels(operator)
            if not is_packages:
                self._leave_out(f"the compiler does with {operator}")
        if state.is_custom_operator(operator):
            self.bodies += [] if is_packages else [operator]
            self.rules += _programs_rules(operator, rules)
            yield from extensions.all_of(operator)
            if not (is_packages or any(it in self._sampled for it in state.overloads(operator))):
                for key in declarations.unshown_kernels(operator):
                    self._leave_out(f"the {key} kernel of {operator} does")
            elif self._trust.is_within_program and not self._is_asked(operator):
                # A branch that the sample has not taken may call it in another mode.
                for key in declarations.kernels_of_some_modes(operator):
                    self._leave_out(f"the {key} kernel of {operator} does")

    def _is_asked(self, operator: Any) -> bool:
        """As against those that the sample of a call has only reached."""
        return state.family_of(operator) is state.family_of(next(iter(self._sampled)))

    def _leave_out(self, what: str) -> None:
        self.rules.append(hidden := Hidden.kernel(what))
        self._trust.leaves_out(hidden)


def has_own_rule(operator: Any, others: Collection[Any]) -> bool:
    """Whether Inductor may run code of the program's for it, in a graph with those operators."""
    if not state.is_custom_operator(operator):
        return False
    run = (
        *declarations.fake_kernels(operator),
        *declarations.kernels_traced_again(operator, others),
    )
    is_hidden = any(type(it) is Hidden for it in run)
    return is_hidden or bool(_programs_rules(operator, extensions.rules_of(operator)))


def _programs_rules(operator: Any, rules: list[Extension]) -> list[Any]:
    finders = declarations.fake_kernels, declarations.rules_for_modes
    fakes = (it for one in state.overloads(operator) for find in finders for it in find(one))
    own = (it for it in rules if any(map(_additions.holds_programs_code, tree_leaves(it.value))))
    return [*filter(_additions.holds_programs_code, fakes), *(it.entry for it in own)]


def _gradient_keys(operator: Any) -> list[str]:
    """A kernel may be for one kind of device."""
    is_custom = state.is_custom_operator(operator)
    keys = state.keys_with_python_kernels(state.family_of(operator)) if is_custom else ()
    own = (it for it in keys if it.startswith("Autograd"))
    return ["Autograd", "AutogradCPU", "AutogradCUDA", *own]
