"""Each case changes something of the compiler's by `K`."""

import contextlib
import os
from unittest import mock

import torch
import torch._inductor.config as inductor
from rule_cases import helper, set_factors
from switched import K, Named, X, case, gives, inside, main, operator
from torch._inductor.custom_graph_pass import CustomGraphPass

aten = torch.ops.aten


def second_level(graph, inputs):
    """No frame is stored for a backend of the program's."""
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


@case
def shared_storage():
    def function(a, b):
        a.mul_(2)
        return a + b

    a = torch.ones(4)
    b = a.detach() if K == 3 else torch.ones(4)
    return gives(function, torch.full([4], 1.0 + K), a, b, backend=second_level)


@case
def offset():
    x = torch.arange(12.0)[K : K + 4]
    return gives(lambda x: x.as_strided((4,), (1,), 1) * 2, (X + 1) * 2, x, backend=second_level)


@case
def attention_backend():
    attend = torch.compile(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q))
    torch.backends.cuda.enable_flash_sdp(K == 2)
    try:
        attend(q := torch.ones(1, 1, 1, 1))
        with torch.profiler.profile() as profile:
            attend(q)
    finally:
        torch.backends.cuda.enable_flash_sdp(True)
    return any("flash" in it.name for it in profile.events()) == (K == 2)


@case
def helper_of_a_pass():
    with inductor.patch(pre_grad_custom_pass=Named(lambda graph: set_factors(graph, helper()))):
        return gives(lambda x: torch.mul(x, 5), X * K)


@case
def pass_that_reads_the_environment():
    options = {"pre_grad_custom_pass": lambda it: set_factors(it, int(os.getenv("factor".upper())))}
    return gives(lambda x: torch.mul(x, 6), X * K, options=options)


class Rescale(CustomGraphPass):
    def __call__(self, graph):
        set_factors(graph, int(os.getenv("FACTOR")))

    def uuid(self):
        return "never changes"


@case
def pass_whose_uuid_stays():
    with inductor.patch(post_grad_custom_post_pass=Rescale()):
        return gives(lambda x: x * 7, X * K)


@torch.library.custom_op("cases::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


same.register_fake(torch.empty_like)
same.register_autograd(lambda _, slope: slope * K)


@case
def gradient_formula():
    x = X.clone().requires_grad_()
    torch.compile(lambda x: same(x), backend=second_level)(x).backward(X)
    return torch.equal(x.grad, X * K)


@torch.library.custom_op("cases::repeated", mutates_args=())
def repeated(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(K)


repeated.register_fake(lambda x: x.new_empty(len(x) * K))


@case
def fake_kernel():
    return gives(lambda x: repeated(x), X.repeat(K), backend=second_level)


@case
def setting_of_another_module():
    from torch._inductor import config_comms

    name = next(name for name, it in config_comms._config.items() if it.default is False)
    with config_comms.patch({name: K == 3}):
        return gives(lambda x: x[:2], X[:2])


@case
def flag_of_a_backend():
    with torch.backends.mkldnn.flags(enabled=K == 2, allow_tf32=None):
        return gives(lambda x: x[1:], X[1:])


@case
def vector_instructions():
    with inductor.patch({"cpp.vec_isa_ok": K == 3}):
        return gives(lambda x: x[:-1], X[:-1])


@case
def variable_of_a_compiler():
    with mock.patch.dict(os.environ, TRITON_F32_DEFAULT="ieee" if K == 2 else "tf32"):
        return gives(lambda x: x[2:], X[2:])


@case
def libdevice():
    with open(f"libdevice-{os.getpid()}.bc", "w") as file:
        file.write(str(K))
    with mock.patch.dict(os.environ, TRITON_LIBDEVICE_PATH=file.name):
        return gives(lambda x: x[3:], X[3:])


@case
def static_address():
    x = X.clone()
    if K == 3:
        torch._dynamo.mark_static_address(x, guard=False)
    return gives(lambda x: x[::2], X[::2], x)


@case
def hint_override():
    torch._dynamo.mark_dynamic(x := X.clone(), 0, hint_override=1000 * K)
    return gives(lambda x: x[None], X[None], x)


@case
def declared_range():
    torch._dynamo.mark_dynamic(x := X.clone(), 0, min=2, max=16 * K)
    return gives(lambda x: x[None, None], X[None, None], x)


@case
def strides_that_a_pass_hides():
    @torch.compiler.allow_in_graph
    def accumulate(x):
        terms = [x.neg(), torch.zeros(x.shape)]
        return torch.add(*terms[:: 1 if K == 2 else -1])

    x = torch.ones(4, 2).t()
    return torch.compile(lambda x: accumulate(x))(x).stride() == accumulate(x).stride()


@case
def check_in_a_formula():
    def formula(_, slope):
        count = (slope > 0).sum().item()
        torch._check(count % K == 0)
        return slope * count

    copy = operator("checked", CPU=torch.clone, Meta=torch.empty_like)
    torch.library.register_autograd(copy.default, formula)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        result = torch.compile(lambda x: copy(x), backend=second_level)(X.clone().requires_grad_())
        try:
            result.backward(torch.ones(4))
        except RuntimeError:
            return K == 3
    return K == 2


def layer_of(forward, *weights):
    layer = type("Layer", (torch.nn.Module,), {"forward": forward})()
    layer.first, layer.last = (torch.nn.Parameter(weights[at]) for at in (0, -1))
    return layer


def frozen(forward, *weights):
    layer = layer_of(forward, *weights)
    with inductor.patch(freezing=True), torch.no_grad():
        return gives(layer, layer(torch.ones(16)), torch.ones(16))


@case
def frozen_number():
    return frozen(lambda self, x: x * self.first, torch.tensor(float(K)))


@case
def frozen_weights_that_are_tied():
    weights = [torch.full([16], float(it)) for it in range(1, K)]
    return frozen(lambda self, x: x * self.first + self.last, *weights)


@case
def constant_in_the_programs_memory():
    table = torch.zeros(16).numpy()
    look_up = torch.compiler.allow_in_graph(lambda x: x * torch.from_numpy(table))
    compiled = torch.compile(lambda x: look_up(x))
    compiled(torch.ones(16))
    table += K
    return torch.equal(compiled(torch.ones(16)), torch.from_numpy(table))


@case
def number_in_the_programs_memory():
    number = torch.zeros((), dtype=torch.uint8).numpy()
    scale = torch.compiler.allow_in_graph(lambda x: x * torch.from_numpy(number))
    compiled = torch.compile(lambda x: scale(x), options={"always_keep_tensor_constants": True})
    compiled(X)
    number += K
    return torch.equal(compiled(X), X * K)


@case
def frozen_weights_over_one_memory():
    first = torch.ones(16).numpy()
    last = first.copy() if K == 3 else first
    layer = layer_of(
        lambda self, x: x * self.first - self.last, *map(torch.from_numpy, (first, last))
    )
    with inductor.patch(freezing=True), torch.no_grad():
        (compiled := torch.compile(layer))(X[:1])
        last += 5
        return torch.equal(compiled(X[:1]), layer(X[:1]))


@case
def weights_that_the_tracer_marks():
    layer = torch.nn.Linear(32, 32, bias=False).requires_grad_(False)
    layer.register_buffer("buffer", torch.eye(32))
    layer.plain = torch.eye(32)
    return gives(lambda x: layer(x) @ layer.buffer @ layer.plain, layer.weight.t(), torch.eye(32))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@case
def threads_of_cpp():
    with threads(K):
        return gives(lambda x: x * 2, X * 2)


@case
def cores_of_the_host():
    with threads(2), mock.patch("os.cpu_count", return_value=K):
        return gives(lambda x: x * 11, X * 11)


@case
def decomposition_in_the_copy():
    from torch._inductor.decomposition import select_decomp_table

    changed = {torch.ops.aten.asinh.default: lambda x: x * 3} if K == 3 else {}
    with mock.patch.dict(select_decomp_table(), changed):
        return torch.allclose(
            torch.compile(lambda x: x.asinh())(X), X * 3 if changed else X.asinh()
        )


@case
def rule_of_pytorchs_that_drops_an_operator():
    post_grad = inside("_inductor.fx_passes.post_grad")
    rules = {torch.ops.aten.neg.default: (post_grad.true_noop, 0)} if K == 3 else {}
    with mock.patch.dict(post_grad.noop_registry, rules):
        return gives(lambda x: x.neg() + 1, X + 1 if rules else 1 - X)


@case
def rule_that_turns_an_operator_into_a_write():
    reinplace = inside("_inductor.fx_passes.reinplace")
    rule = reinplace.InplaceableOp(torch.ops.aten.cos_.default, 0, extra_check=lambda _: K == 3)
    with mock.patch.dict(reinplace.inplaceable_ops, {torch.ops.aten.sin.default: rule}):
        result = torch.compile(lambda x: (x + 1).sin())(X)
    return torch.allclose(result, (X + 1).cos() if K == 3 else (X + 1).sin())


@case
def threads_that_chose_a_layout_that_was_only_read():
    x = torch.ones(2, 4, 5, 5, 5).contiguous(memory_format=torch.channels_last_3d)
    weight = torch.ones(4, 4, 1, 1, 1)

    def cut(rows):
        # The variable gives its name to the node.
        unused = torch.conv3d(x, weight)
        return rows[: 2 + unused.is_contiguous()]

    with threads(K - 1):
        return gives(cut, cut(X))


@case
def threads_with_no_cpp():
    with threads(K):
        return gives(lambda x: x @ x, torch.eye(32), torch.eye(32))


@case
def threads_that_choose_a_layout():
    x = torch.ones(2, 4, 3, 3, 3).to(memory_format=torch.channels_last_3d)
    weight = torch.ones(4, 4, 1, 1, 1).to(memory_format=torch.channels_last_3d)
    with threads(K - 1):
        return gives(lambda x, it: torch.conv3d(x, it), x * 4, x, weight)


@case
def setting_that_is_left_out():
    with torch._dynamo.config.patch(debug_dir_root=f"debug-{K}"):
        return gives(lambda x: x[:1], X[:1])


@case
def compiled_on_one_rank():
    with torch.compiler.config.patch(compile_on_one_rank=True):
        return gives(lambda x: x[:3], X[:3])


main()
