//! What to change, for each cause. `tests/python/test_advice.py` follows each piece of advice, and
//! checks that the compiles go.

use crate::profile::{Cause, CauseKind, Cure, Detail};

pub(super) const SUPPRESSED: &str =
    "Turn torch._dynamo.config.suppress_errors off to see the error.";

pub(super) const PINNED: &str = "A symbol could change the result of this line, so the value is \
    compiled in; compute that part outside the compiled function, and pass the result in a tensor.";

pub(super) const FILLED: &str = "The compiled code adds to a dict or list, and each state of that \
    gets a graph; skip the container while torch.compiler.is_compiling(), or use it only in a \
    function under torch.compiler.disable.";

/// For code that the tracer gave up, by the tracer's name for the obstacle.
pub(super) fn for_uncompiled(reason: &str) -> &'static str {
    if reason.contains("side effect") || reason.contains("Mutating a variable") {
        "That line changes an object inside a checkpoint. Remove the change, or, if the backward pass \
         need not repeat it, set torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True."
    } else {
        "Remove the graph break at that line, or move the line out of the loop, `try`, `with` or \
         checkpoint around it."
    }
}

/// For a function that was traced although code is reused.
pub(super) fn cure(cure: Cure) -> &'static str {
    match cure {
        Cure::RunAgain => "Nothing to change: it is stored now, and the next start loads it.",
        Cure::KeepAlike => {
            "It is now stored for this case too. Keep that the same in every run and on every host, \
             and one trace serves them all."
        }
        Cure::CheckStores => {
            "Give every host the same secret, and keep the stores in reach and large enough; \
             `shapewise doctor` checks them."
        }
        Cure::MoveOut => {
            "Do that outside the compiled function and pass the result in, or move it into a function \
             under torch.compiler.disable."
        }
        Cure::UseInductor => "Give torch.compile its default backend, inductor.",
        Cure::UseRelease => "Install a release that it names.",
        Cure::UseNoGrad => "If the job never calls backward, run it under torch.no_grad().",
        Cure::UseOperator => {
            "Take allow_in_graph off the function so that it is traced, or make it a \
             torch.library.custom_op."
        }
        Cure::ReadOnce => "Read the value once, into a global, and have that code use the global.",
        Cure::ImportEarly => "Import the module that registers it before the first compiled call.",
        Cure::NamePass => {
            "Make the pass a CustomGraphPass with a uuid(), so that Inductor caches its graphs."
        }
        Cure::UseHooks => {
            "Use a setting, a CustomGraphPass, register_decomposition or register_lowering instead, or \
             move that into a module which only the runs that need it import."
        }
        Cure::TurnOff => "Turn that off in the runs that should start fast.",
        Cure::Unrecorded => "This record names no cure; run the job again to get one.",
        Cure::Unknown => "No cure is known; please report the case.",
    }
}

pub(super) fn advice(cause: &Cause, has_remedy: bool) -> String {
    use {CauseKind as Kind, Detail::*};
    let advice = match (cause.kind, cause.detail) {
        (Kind::First, _) => "Nothing to change: every process compiles a function once.",
        (_, FromTensor) => {
            "The graph breaks to take this number out of a tensor, and the code after that is compiled \
             for its values; set torch._dynamo.config.capture_scalar_outputs = True."
        }
        (_, Hook) => {
            "A hook is compiled in with all that it reads; put torch.compiler.disable on the hook."
        }
        (_, Filled) => FILLED,
        (_, Inference) => {
            "A tensor that was made under torch.inference_mode() needs graphs of its own; make the \
             inputs of the warm-up in the same mode as those that you serve."
        }
        (_, Global) => {
            "Each value of this setting gets a graph; set it once, before the first compiled call."
        }
        (Kind::Size | Kind::Number, Weight | ModuleInteger) if has_remedy => {
            "Nothing to change: it is a symbol now, and the job's next run starts with it as one."
        }
        (Kind::Size | Kind::Number, Weight | ModuleInteger | Constant) => {
            "PyTorch compiles this in as a constant; to make it a symbol, add its name to \
             TORCH_COMPILE_DYNAMIC_SOURCES."
        }
        (Kind::Size | Kind::Number, Static) => {
            "dynamic=False, mark_static or a list of static sources asks for a graph for each \
             value; remove that, or keep to a few values."
        }
        (Kind::Size | Kind::Number, Branch) => {
            "The code or the compiler branches on this, and each side needs a graph; keep the calls \
             on one side, as by padding."
        }
        (Kind::Number | Kind::Pinned, Float) => {
            "Each value of this float can need a graph; hold it in a tensor, and update that in place."
        }
        (Kind::Size | Kind::Number, _) => {
            "Nothing to change: it is in the profile now, and the job's next run starts with it dynamic."
        }
        (Kind::SizeZeroOrOne, _) => {
            "Sizes 0 and 1 get graphs of their own, so pad such inputs to 2; or, at a risk, use \
             mark_unbacked (a call that broadcasts a size of 1 can then fail) or \
             backed_size_oblivious (squeeze can then give a wrong result)."
        }
        (Kind::Pinned, Unlisted) => PINNED,
        (Kind::Pinned, _) => {
            "This line needs the value itself, as int(), range() and a list index do, so each value \
             gets a graph; use tensor operations there, or keep to a few values."
        }
        (Kind::Stride, _) => "Call .contiguous() on it before the compiled function.",
        (Kind::Rank, _) => {
            "Give it the same number of dimensions in every call, as with .unsqueeze(0)."
        }
        (Kind::Dtype, _) => "Convert it to one dtype with .to() before the compiled function.",
        (Kind::Device, _) => "Move it to one device with .to() before the compiled function.",
        (Kind::Grad, _) => {
            "Each mix of grad mode, autocast and requires_grad needs a graph; warm up in the mode \
             that you serve in, and .detach() inputs that need no gradient."
        }
        (Kind::Value, Switch) => {
            "Each value gets a graph; warm up with the value that you serve with, or test it outside \
             the compiled function."
        }
        (Kind::Value, _) => {
            "Each string gets a graph; look it up outside the compiled function and pass what you \
             found, or raise torch._dynamo.config.recompile_limit if there are only a few."
        }
        (Kind::Structure, Class) => {
            "Each class gets a graph, and a class statement makes a new one each time it runs; define \
             it once, and use that one for every call."
        }
        (Kind::Structure, _) => {
            "Each length, set of keys and type gets a graph; pass the same ones every time, or stack \
             the tensors into one."
        }
        (Kind::Other, Identity) => {
            "Each function, class or object gets a graph; make it once and pass the same one every time."
        }
        (Kind::Other, Alias) => {
            "Passing one tensor for two inputs needs a graph of its own; pass a .clone() for one of them."
        }
        (Kind::Other, _) => "Run with TORCH_LOGS=recompiles to see the guard in PyTorch's words.",
    };
    advice.into()
}
