"""An unmodified Linen module as a `Network`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import errors, linen as nn, traverse_util

from fedfusion_jax.core.types import SOWN_LOSSES, Path, Variables
from fedfusion_jax.models.batch_norm import Batch, train_batch_norm
from fedfusion_jax.models.linen_modes import imposing
from fedfusion_jax.models.network import Call, mentions_loss, takes_batch_mask, takes_mode

_NORM_TYPES = (nn.BatchNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.InstanceNorm)
_FLEETING = ("intermediates", "perturbations")
_TRACES = itertools.count()


def _masking(batch: Batch) -> Callable[..., Any]:
    """An interceptor that replaces `nn.BatchNorm`'s own call, underneath any subclass's."""

    def intercept(stock: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        called = isinstance(layer, _NORM_TYPES) and context.method_name == "__call__"
        if batch.note and called and args:
            batch.note(layer.path, args[0])

        def batch_norm(
            x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None
        ) -> jax.Array:
            if layer.path in batch.held:
                vars(layer)["use_running_average"] = None  # modules are frozen; this is a copy
                return stock(x, True, mask=mask)
            testing = use_running_average or layer.use_running_average
            if testing or not layer.has_variable("batch_stats", "mean"):
                return stock(x, use_running_average, mask=mask)
            arrays = {**layer.variables.get("params", {}), **layer.variables["batch_stats"]}
            y, running = train_batch_norm(layer, layer.path, arrays, x, batch, mask)
            for name, value in running.items():
                layer.put_variable("batch_stats", name, value)
            return y

        is_own = context.orig_method.func.__qualname__ == "BatchNorm.__call__"
        return (batch_norm if is_own and isinstance(layer, nn.BatchNorm) else stock)(
            *args, **kwargs
        )

    return intercept


class LinenNetwork:
    """Linen does not list a module's random streams, so the first trace of each kind notes them."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        self.module, self.call = module, call
        self.norm_paths: set[Path] = set()
        self._streams: dict[tuple[str, bool], set[str]] = {}
        self._sown: set[Path] = set()
        self._writes_in_testing = False
        self.takes_batch_mask = takes_batch_mask(module)
        self.untrained_losses: set[str] = set()

    @property
    def sows_losses(self) -> bool:
        return any(mentions_loss(path[0]) for path in self._sown)

    def _noting(self, streams: set[str], offered: bool) -> Callable[..., Any]:
        """An interceptor that notes streams, sown values and normalisation layers.

        If streams are `offered`, a module that asks whether it has one is given it.
        """

        def make_rng(name: str = "params") -> jax.Array:
            streams.add(name)
            return jax.random.key(0)

        def has_rng(name: str) -> bool:
            streams.update([name] if offered else [])
            return name == "params" or name in streams

        def sow(module: nn.Module, col: str, name: str, *args: Any, **kwargs: Any) -> bool:
            self._sown.add((col, *module.path, name))
            return type(module).sow(module, col, name, *args, **kwargs)

        def intercept(stock: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            module = context.module
            if isinstance(module, _NORM_TYPES) and context.method_name == "__call__":
                self.norm_paths.add(module.path)
            vars(module).update(
                make_rng=make_rng, has_rng=has_rng, sow=functools.partial(sow, module)
            )
            return stock(*args, **kwargs)

        return intercept

    @contextlib.contextmanager
    def _running(
        self, job: str, x: jax.Array, training: bool, key: jax.Array, mask: jax.Array | None = None
    ) -> Iterator[dict[str, Any]]:
        """The `rngs` and `method` for `init` or `apply`, with the interceptors in place."""

        def method(module: Any) -> Any:
            # nn.jit reuses a trace unless the flags differ, and cannot see interceptors.
            module.scope.flags = {**module.scope.flags, "trace": next(_TRACES)}
            return self.call(module, x, training, key, mask=mask)

        streams = self._streams.get((job, training), set())
        # Flax draws from "params" for a stream that a lifted transform does not pass on.
        leading = "params" if job == "init" else "dropout"
        names = sorted({*streams, "params"}, key=lambda n: (n != leading, n == "params", n))
        rngs = {name: jax.random.fold_in(key, at) if at else key for at, name in enumerate(names)}
        with contextlib.ExitStack() as stack:
            if (job, training) not in self._streams:
                stack.enter_context(nn.intercept_methods(self._noting(streams, training)))
            if not takes_mode(self.module):
                stack.enter_context(nn.intercept_methods(imposing(self.module, training)))
            yield {"rngs": rngs, "method": method}
        self._streams[job, training] = streams

    def init(self, key: jax.Array, x: jax.Array, training: bool) -> Variables:
        with self._running("init", x, training, key) as arguments:
            made = self.module.init(**arguments, mutable=nn.DenyList(_FLEETING))
        flat = traverse_util.flatten_dict(nn.unbox(made))
        return traverse_util.unflatten_dict({p: v for p, v in flat.items() if p not in self._sown})

    def train(
        self, variables: Variables, x: jax.Array, batch: Batch, key: jax.Array
    ) -> tuple[Any, Variables]:
        loss_paths = {path for path in self._sown if mentions_loss(path[0])}
        mutable = sorted({*variables, *(path[0] for path in loss_paths)} - {"params"})
        with (
            self._running("apply", x, True, key, batch.mask) as given,
            nn.intercept_methods(_masking(batch)),
        ):
            outputs, updated = self.module.apply(variables, **given, mutable=mutable)
        flat = traverse_util.flatten_dict(updated, is_leaf=lambda path, _: path in loss_paths)
        losses = {"/".join(path): flat.pop(path) for path in sorted(loss_paths & flat.keys())}
        names = {"/".join(p) for p in self._sown if mentions_loss(p[0]) or mentions_loss(p[-1])}
        self.untrained_losses = names - losses.keys()
        return outputs, traverse_util.unflatten_dict(flat) | {SOWN_LOSSES: losses}

    def predict(self, variables: Variables, x: jax.Array) -> Any:
        mutable = [name for name in variables if name != "params" and self._writes_in_testing]
        try:
            with self._running("apply", x, False, jax.random.key(0)) as arguments:
                return self.module.apply(variables, **arguments, mutable=mutable)[0]
        except errors.ModifyScopeVariableError:
            if self._writes_in_testing:
                raise
        self._writes_in_testing = True
        return self.predict(variables, x)
