"""The kernel that `specialize` returns: its launches, and its compiles ahead of time."""

import functools
import inspect
import os
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .. import _autosave, _log, _process
from .._native import Assumptions, Error, Launcher, Session, Specializer, Target
from . import _internals, _signature
from ._guard import Guarded
from ._hooks import hooks, read_metadata

_RUN_KEYWORDS = ("grid", "warmup")
_launchers: weakref.WeakSet[Launcher] = weakref.WeakSet()


class Specialized:
    """Mixed into the kernel's own class, so that Triton and PyTorch still know it for a kernel."""

    _shapewise: "_Dispatcher"
    _launch_on: Callable[..., Any]
    run: Launcher

    @classmethod
    def around(cls, kernel: Any) -> "Specialized":
        made: Specialized = _internals.copy_as(kernel, _mixed_into(kernel.__class__))
        made._shapewise = _Dispatcher(kernel)
        made.run = made._shapewise.launcher
        made._launch_on = made.run.launch
        return made

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if type(self.run) is Launcher and grid is not None:
            # The cheapest way to bind a first argument.
            return types.MethodType(self._launch_on, grid)
        # A profiler may have wrapped `run`.
        return functools.partial(self.run, grid=grid, warmup=False)

    def precompile(self, target: str | Target | None = None) -> list[Any]:
        """Triton's compiled kernels for the plan, the most specialized first and the generic last.

        It needs no GPU and no launch in this process, and it fills Triton's cache for the next run.
        `target` is a name such as `sm_90` or `gfx942`; the default is this machine's GPU.
        """
        named = Target.detect() if target is None else Target(str(target))
        return self._shapewise.precompile(named)


@functools.cache
def _mixed_into(kind: type) -> type[Specialized]:
    return type(kind.__name__, (Specialized, kind), {})


class _Site:
    """The launches of a kernel that have one signature."""

    def __init__(self, name: str, source: str, signature: str, parameters: list[str]) -> None:
        self.signature = signature
        self.parameters = parameters
        self.process = os.getpid()
        self.specializer = Specializer(_session(), name, source, signature, parameters)
        self.variants: dict[Assumptions, _Variant] = {}

    def facts(self, assumptions: Assumptions) -> _internals.Facts:
        return dict(zip(self.parameters, assumptions.arguments(), strict=True))


class _Variant:
    """A site's kernel under one set of assumptions."""

    def __init__(self, site: _Site, assumptions: Assumptions, kernel: Any) -> None:
        self.site, self.specializer, self.assumptions = site, site.specializer, assumptions
        self.kernel, self.run = kernel, kernel.run
        # What `launch_metadata` is told of the compiled kernel.
        self.metadata: Any = None
        # By the compiled kernel, of which Triton makes one for each width and GPU.
        self.guarded: dict[Any, Any] = {}


class _Dispatcher:
    """What a `Launcher` calls for all that is not routine."""

    def __init__(self, kernel: Any) -> None:
        self.plain = kernel
        self.name: str = kernel.fn.__name__
        self.is_interpreted = _internals.is_interpreted(kernel)
        self.describe_launch: Any = None
        self.sites: dict[_signature.Signature, _Site] = {}
        self.is_disabled: bool | None = None
        self.source = ""
        self.parameters: list[_internals.Parameter] | None = None
        try:
            self.describe_launch = _internals.launch_metadata(kernel)
            self.source = _internals.source(kernel)
            self.parameters = _internals.parameters(kernel)
            problem = "it has *args, or parameters that are keyword-only or positional-only"
        except Exception as error:
            problem = _brief(error)
        if self.parameters is None:
            _log.warn_once(f"the kernel {self.name} is left to Triton: {problem}")
        parameters = self.parameters or []

        def describe(value: Any, position: int | None) -> _signature.Description:
            return _signature.describe(value, None if position is None else parameters[position])

        has_metadata = self.describe_launch is not None
        self.launcher = Launcher(self, parameters, describe, hooks, has_metadata, _log.warn_once)
        _launchers.add(self.launcher)

    def look_up(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Variant, list[int]] | None:
        """`None` if the launch is not ours to specialize. Triton reports wrong arguments itself."""
        try:
            return self._look_up(args, kwargs)
        except Exception as error:
            message = f"a launch of {self.name} is left to Triton: {_brief(error)}"
            _log.warn_once(message, kind=f"launch of {self.name}")
            return None

    def _look_up(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Variant, list[int]] | None:
        if self.is_disabled is None:
            self.is_disabled = _process.settings().disabled
        parameters = self.parameters
        if self.is_disabled or parameters is None or len(args) > len(parameters):
            return None
        values, options = self._bind(args, kwargs)
        if any(value is inspect.Parameter.empty for value in values):
            return None
        signature, shape = _signature.split(parameters, values, options)
        site = self.sites.get(signature)
        if site is None or site.process != os.getpid():
            names = _signature.shape_parameters(parameters, signature)
            site = _Site(self.name, self.source, _signature.encode(signature), names)
            self.sites[signature] = site
        assumptions = site.specializer.select(shape)
        if assumptions not in site.variants:
            _log.logger.info("kernel %s: a variant for %s", self.name, assumptions)
            kernel = self.plain
            if not self.is_interpreted:
                kernel = _internals.variant(kernel, site.facts(assumptions))
            site.variants[assumptions] = _Variant(site, assumptions, kernel)
        return site.variants[assumptions], shape

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A value for each parameter, and the options."""
        options = {name: value for name, value in kwargs.items() if name not in _RUN_KEYWORDS}
        rest = (self.parameters or [])[len(args) :]
        return [*args, *(options.pop(own.name, own.default) for own in rest)], options

    def recover(
        self, variant: _Variant, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A variant that does not compile, or does not fit the GPU, gives way to Triton's own."""
        again = functools.partial(variant.run, *args, **{**kwargs, "warmup": True})
        if variant.kernel is self.plain or not _has_not_run(error, again):
            try:
                raise error
            finally:
                # This frame is in its traceback, and the cycle would keep the arguments alive.
                del error
        compiled = self.plain.run(*args, **kwargs)
        site, assumptions = variant.site, variant.assumptions
        site.variants[assumptions] = _Variant(site, assumptions, self.plain)
        self.launcher.forget()
        cause = _brief(error)
        _log.warn_once(f"the kernel {self.name} is left to Triton for {assumptions}: {cause}")
        return compiled

    def guard(self, variant: _Variant, compiled: Any, kwargs: dict[str, Any]) -> Any:
        """What launches return, now that `variant` has given `compiled` for the first time."""
        guarded = compiled
        if compiled is not None and variant.kernel is not self.plain:
            guarded = self._guard(compiled, variant.site, variant.assumptions, kwargs)
        return variant.guarded.setdefault(compiled, guarded)

    def _guard(
        self, compiled: Any, site: _Site, assumptions: Assumptions, kwargs: dict[str, Any]
    ) -> Guarded:
        names = self.plain.arg_names
        others = (*names, *_RUN_KEYWORDS)
        options = {name: value for name, value in kwargs.items() if name not in others}

        def refit(values: Sequence[Any]) -> Any:
            return self.launcher(*values, grid=None, warmup=True, **options)

        return Guarded(compiled, names, site.facts(assumptions), refit)

    def metadata(
        self, variant: _Variant, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str | None, list[tuple[str, float]]]:
        """What the kernel's `launch_metadata` says. The launch reports a failure to compile."""
        grid, (values, options) = kwargs["grid"], self._bind(args, kwargs)
        if variant.metadata is None:
            try:
                variant.metadata = self.launcher(*args, **{**kwargs, "warmup": True}).metadata
            except Exception:
                variant.metadata = _internals.placeholder_metadata(self.plain, options)
        named = dict(zip(self.plain.arg_names, values, strict=True))
        sizes = grid(named) if callable(grid) else grid
        return read_metadata(self.describe_launch(sizes, variant.metadata, named))

    def precompile(self, target: Target) -> list[Any]:
        gpu = _internals.gpu_target(target)
        sites = {site.signature: site for site in list(self.sites.values())}
        for name, signature, parameters in Specializer.stored(_session(), self.source):
            if name == self.name and signature not in sites:
                sites[signature] = _Site(name, self.source, signature, parameters)
        busiest_first = sorted(sites.values(), key=lambda site: -site.specializer.calls())
        work = [
            (site, *each) for site in busiest_first for each in site.specializer.ahead_of_time()
        ]
        if not work:
            job = _process.settings().job
            where = "this process, and no job is named" if job is None else f"the job {job}"
            raise Error(f"no launch of the kernel {self.name} with this source is known to {where}")
        work.sort(key=lambda item: -item[1].strength())
        compiled, failures = [], []
        with _internals.compiling():
            for site, assumptions, shapes in work:
                try:
                    compiled += [self._compile(site, assumptions, shape, gpu) for shape in shapes]
                except Exception as error:
                    what = f"the kernel {self.name} does not compile for {target} as {assumptions}"
                    failures.append((what, error))
        if not compiled:
            what, cause = failures[-1]
            log = "\n".join(str(own) for own in _causes(cause))
            raise Error(f"{what}: {log}") from cause
        for what, cause in failures:
            _log.warn_once(f"{what}: {_brief(cause)}")
        return compiled

    def _compile(
        self, site: _Site, assumptions: Assumptions, shape: Sequence[int], gpu: Any
    ) -> Any:
        values, options = _signature.rebuild(site.signature, shape, self.plain)
        variant = _internals.variant(self.plain, site.facts(assumptions), gpu)
        compiled = variant.run(*values, grid=None, warmup=True, **options)
        return self._guard(compiled, site, assumptions, options)


def _has_not_run(error: Exception, compile_again: Callable[[], object]) -> bool:
    """Whether `error` is known to have come before the launch, so that another is harmless."""
    if _internals.is_raised_before_launch(error):
        return True
    try:
        compile_again()
    except Exception:
        return True
    return False


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__)]


def _brief(error: BaseException) -> str:
    """Triton's messages quote the source first, and give the cause last."""
    error = _causes(error)[-1]
    last = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last}"


def _session() -> Session:
    session = _process.session()
    _autosave.keep_saving(session)
    return session


def _forget_routes() -> None:
    """A forked child saves its launches only once it has opened a site of its own."""
    for launcher in _launchers:
        launcher.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_routes)
