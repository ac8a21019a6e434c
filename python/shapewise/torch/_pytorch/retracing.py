"""Compiled autograd gets a stored backward pass by tracing its text again."""

import ast
import operator
from typing import Any

import torch


def keeps_meaning(entry: Any) -> bool:
    """Of AOTAutograd's entry. That trace makes a constant of each call that no input leads to."""
    if (stored := getattr(entry, "serialized_bw_module", None)) is None:
        return True
    function = ast.parse(stored.args[0]["_code"]).body[-1]
    assert isinstance(function, ast.FunctionDef)
    traced = {it.arg for it in function.args.args[1:]}
    for step in (it for it in function.body if isinstance(it, ast.Assign)):
        if any(isinstance(it, ast.Name) and it.id in traced for it in ast.walk(step.value)):
            traced.update(map(ast.unparse, step.targets))
        elif isinstance(step.value, ast.Call) and not _is_constant(ast.unparse(step.value.func)):
            return False
    return True


def _is_constant(function: str) -> bool:
    if not function.startswith("torch.ops."):
        return True
    if not function.startswith(("torch.ops.aten.", "torch.ops.prims.")) or "seed" in function:
        return False
    tags = getattr(operator.attrgetter(function.removeprefix("torch."))(torch), "tags", ())
    return torch.Tag.nondeterministic_seeded not in tags
