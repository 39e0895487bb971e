"""OUIDecay for Flax Linen."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import optax
from flax import linen as nn
from flax import traverse_util
from flax.core import scope
from flax.training import train_state

from ouidecay_jax._activations.recorder import ActivationRecorder, Selection, Valid
from ouidecay_jax._activations.sampling import Sample
from ouidecay_jax._compat import disable_linen_trace_cache, make_unique_collection_name
from ouidecay_jax._tree import flatten_with_paths, format_path, parse_path

__all__ = ["TrainState", "capture"]

_COLLECTION, _NAME = "intermediates", "ouidecay_sample"
_ERROR_HINT = (
    "Add `'intermediates': 0` to the `variable_axes` of `nn.scan`, `nn.vmap` or `nn.RNN`. "
    "`nn.WeightNorm` has no such entry."
)
_FOR_THE_OPTIMIZER = ("intermediates", "value", "held_out_fn")


def capture(
    apply: Callable[..., Any],
    *,
    layers: Selection | None = None,
    exclude: Selection = (),
    valid: Valid = None,
) -> Callable[..., tuple[Any, dict[str, tuple[Sample, ...]]]]:
    """Makes `model.apply` also return the `intermediates` that OUIDecay reads.

    It watches the output of every module that owns a `kernel`, except the first and the last to
    be called. Those are watched too if the model has under four layers, or if they are a stack.

    Args:
        apply: `model.apply`, or a function that passes its arguments on to it.
        layers: watch exactly these: glob patterns for a layer's path or an enclosing module's, or
            a function from a path to a boolean.
        exclude: never watch these; given like `layers`.
        valid: true for real data and false for padding, shaped `(batch,)` or `(batch, tokens)`,
            or a function from a layer's path to such a mask.

    Returns:
        A function with the arguments of `apply` that returns `(its result, intermediates)`.

    Examples:
        >>> import jax
        >>> model, x = nn.Sequential([nn.Dense(4) for _ in range(4)]), np.ones((2, 3))
        >>> y, intermediates = capture(model.apply)(model.init(jax.random.key(0), x), x)
        >>> list(intermediates)
        ['layers_1', 'layers_2']
    """

    def captured_apply(
        variables: Mapping[str, Any], *args: Any, mutable: Any = False, **kwargs: Any
    ) -> tuple[Any, dict[str, tuple[Sample, ...]]]:
        if kwargs.get("capture_intermediates"):
            mutable = scope.union_filters(mutable, _COLLECTION)
        recorder = ActivationRecorder(layers, exclude, valid)
        # A model that is jitted whole is looked up before the interceptor can flag its scope.
        unused = make_unique_collection_name()
        writable = scope.union_filters(mutable, [_COLLECTION, unused])
        if writable is True or isinstance(writable, scope.DenyList):
            writable = scope.subtract_filters(writable, unused)
        with nn.intercept_methods(_interceptor(recorder)):
            output, changed = apply(variables, *args, mutable=writable, **kwargs)

        changed = dict(changed)
        sown = traverse_util.flatten_dict(changed.pop(_COLLECTION, {}))
        samples = {
            format_path(parse_path(key[:-1])): sown.pop(key)
            for key in list(sown)
            if key[-1] == _NAME
        }
        if sown and scope.in_filter(mutable, _COLLECTION):
            changed[_COLLECTION] = traverse_util.unflatten_dict(sown)
        kernel_shapes = {
            format_path(path[:-1]): np.shape(leaf)
            for path, leaf in flatten_with_paths(variables.get("params"))
            if path[-1] == "kernel"
        }
        result = output if mutable is False else (output, changed)
        return result, recorder.finish(samples, kernel_shapes, _ERROR_HINT)

    return captured_apply


def _interceptor(recorder: ActivationRecorder) -> Any:
    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)
        # `nn.jit` would reuse a trace made without this interceptor, or at another path.
        disable_linen_trace_cache(module)
        calls_before = len(recorder.calls)
        output = method(*args, **kwargs)
        if context.method_name == "__call__" and module.has_variable("params", "kernel"):
            path = format_path(parse_path(module.path))
            # A transformed or subclassed layer comes by twice. The inner call is the layer itself.
            if path not in recorder.calls[calls_before:]:
                kernel = nn.meta.unbox(module.get_variable("params", "kernel"))
                if reading := recorder.read(path, np.shape(kernel), output):
                    module.sow(_COLLECTION, _NAME, reading)
        return output

    return intercept


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, whose `apply_gradients` hands `intermediates` to the optimizer."""

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """Takes one step.

        `intermediates`, `value` and `held_out_fn` go to the optimizer. As in Flax, other keywords
        replace fields, such as `batch_stats`.
        """
        tx = optax.with_extra_args_support(self.tx)
        extra = {name: kwargs.pop(name) for name in _FOR_THE_OPTIMIZER if name in kwargs}
        update = functools.partial(tx.update, **extra)
        bound = self.replace(tx=optax.GradientTransformation(tx.init, update))  # type: ignore[arg-type]
        stepped = train_state.TrainState.apply_gradients(bound, grads=grads, **kwargs)
        return stepped.replace(tx=kwargs.get("tx", self.tx))
