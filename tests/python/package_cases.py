"""What the untraced code of an installed package can reach. Each case changes it by `K`."""

import functools
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from subclass_cases import negates_by
from switched import K, X, case, gives, operator, refused

sys.path.append(os.path.join(os.path.dirname(__file__), "site-packages"))
import library.flags

library.FACTOR = library.flags.FACTOR = library.config.factor = K
library.VARIABLE.set(K)


@case
def singleton_in_a_cache():
    library.shared_settings().factor = K
    return negates_by(library.by_singleton)


@case
def singleton_in_a_bounded_cache():
    library.shared_table()["factor"] = K
    return negates_by(library.by_bounded_singleton)


class Restoring(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * library.flags.current())


@case
def setting_behind_a_class_in_metadata():
    return negates_by(lambda x: x.recipe.apply(x.inner), Restoring)


@case
def setting_behind_a_list_of_pytorchs():
    recipe = torch.fx.immutable_collections.immutable_list([library.flags.current])
    return negates_by(lambda x: x.inner * x.recipe[0](), recipe)


@case
def late_import_of_a_package():
    return negates_by(library.by_late_import)


@refused
def lookup_of_a_package():
    return negates_by(library.by_lookup)


@case
def config_of_a_package():
    return negates_by(library.by_config)


@case
def context_of_a_package():
    return negates_by(library.by_context)


@refused
def operator_that_is_registered_late():
    if K == 3:
        import library.kernels as _  # noqa: F401
    return negates_by(library.by_late_operator, factor=5)


@case
def array_of_a_package():
    library.ARRAY = np.array([K])
    return negates_by(library.by_array)


@refused
def large_table_of_a_package():
    library.TABLE.update(dict.fromkeys(range(30_000)), factor=K)
    return negates_by(library.by_large_table)


@case
def prefix_of_a_package():
    os.environ["LIBRARY_SCALE"] = str(K)
    return negates_by(library.by_prefix)


@refused
def computed_variable_of_a_package():
    os.environ["LIBRARY_FACTOR"] = str(K)
    return negates_by(library.by_computed_name)


@case
def template_of_a_package():
    os.environ["LIBRARY_SIZE"] = str(K)
    return negates_by(library.by_template)


@case
def weak_reference_of_a_package():
    library.Owner.factor = K
    return negates_by(library.by_weak_reference)


@refused
def file_of_a_package():
    return negates_by(library.by_file)


@refused
def marker_of_a_package():
    Path(f"marker-{K}").touch()
    return negates_by(library.by_marker)


@refused
def clock_of_a_package():
    with mock.patch.object(library.time, "time", functools.partial(float, K)):
        return negates_by(library.by_clock)


@refused
def kernel_of_a_package():
    operator("of_a_package", CompositeImplicitAutograd=lambda x: x * K)
    return negates_by(library.by_kernel)


@case
def setting_that_a_packages_patch_of_fx_reads():
    patch = library.scaling(torch.fx.Interpreter.call_function)
    with mock.patch.object(torch.fx.Interpreter, "call_function", patch):
        return gives(lambda x: torch.ravel(x), X * K)
