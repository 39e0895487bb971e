"""OUIDecay for Flax NNX."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from flax import nnx

from ouidecay_jax._activations.recorder import ActivationRecorder, Selection, Valid
from ouidecay_jax._activations.sampling import Sample
from ouidecay_jax._compat import patch_nnx_module
from ouidecay_jax._tree import format_path, parse_path

__all__ = ["capture"]

_ERROR_HINT = (
    "`capture` keeps its readings in an `nnx.Intermediate` on each layer, so use NNX's transforms, "
    "and map it on axis 0: `nnx.StateAxes({nnx.Intermediate: 0, ...})`."
)


def capture(
    model: Callable[..., Any],
    *,
    layers: Selection | None = None,
    exclude: Selection = (),
    valid: Valid = None,
) -> Callable[..., tuple[Any, dict[str, tuple[Sample, ...]]]]:
    """Makes a model also return the `intermediates` that OUIDecay reads.

    It chooses layers as `ouidecay_jax.linen.capture` does, and takes the same keywords. The model
    itself runs, so BatchNorm's statistics and Dropout's streams advance as usual.

    Args:
        model: an `nnx.Module`, or a method of one.

    Returns:
        A function with the arguments of `model` that returns `(its output, intermediates)`.

    Examples:
        >>> import numpy as np
        >>> model = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(i)) for i in range(4)))
        >>> y, intermediates = capture(model)(np.ones((2, 3)))
        >>> list(intermediates)
        ['layers/1', 'layers/2']
    """
    root = getattr(model, "__self__", model)
    if not isinstance(root, nnx.Module):
        raise TypeError(
            f"`capture` takes an `nnx.Module` or a method of one, not a {type(model).__name__}. "
            "For Linen, use `ouidecay_jax.linen.capture`."
        )

    def captured_call(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, tuple[Sample, ...]]]:
        recorder = ActivationRecorder(layers, exclude, valid)
        modules: dict[str, Any] = {
            format_path(parse_path(path)): module
            for path, module in nnx.iter_modules(root)
            if callable(module) and isinstance(getattr(module, "kernel", None), nnx.Variable)
        }
        patches = contextlib.ExitStack()
        try:
            for path, layer in modules.items():
                restore = patch_nnx_module(
                    layer,
                    _sampling_subclass(type(layer)),  # type: ignore[arg-type]
                    ouidecay_read=functools.partial(recorder.read, path),
                    ouidecay_samples=nnx.Intermediate(()),
                )
                patches.callback(restore)
            output = model(*args, **kwargs)
            samples = {path: layer.ouidecay_samples.get_value() for path, layer in modules.items()}
        except (TypeError, ValueError) as error:
            error.add_note(f"If this comes from `scan`, `vmap` or `nnx.RNN`: {_ERROR_HINT}")
            raise
        finally:
            patches.close()
        kernel_shapes = {path: layer.kernel.shape for path, layer in modules.items()}
        return output, recorder.finish(samples, kernel_shapes, _ERROR_HINT)

    return captured_call


# `nnx.capture` would record whole outputs, which `scan` stacks and `remat` cannot drop. So for the
# length of one call each layer becomes a subclass that samples its own. Class and attributes both
# follow a layer through NNX's transforms, and keep those from reusing an earlier trace.
@functools.cache
def _sampling_subclass(layer_type: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = layer_type.__call__(self, *args, **kwargs)
        if reading := self.ouidecay_read(self.kernel.shape, output):
            self.ouidecay_samples.set_value((*self.ouidecay_samples.get_value(), reading))
        return output

    return type(layer_type.__name__, (layer_type,), {"__call__": call})
