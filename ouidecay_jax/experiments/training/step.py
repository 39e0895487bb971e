"""The training step that every command runs, for any method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import optax
from flax import linen as nn

from ouidecay_jax.experiments.methods import Method
from ouidecay_jax.linen import capture


@dataclass(frozen=True)
class TrainingStep:
    """One step of a Linen model.

    Attributes:
        method: declares the keywords that the optimizer's `update` needs.
        prepare_inputs: from a batch to the model's inputs.
        compute_loss: from the model's outputs and the batch to the mean loss.
        record: wraps `model.apply` so that it also returns the intermediates.
    """

    model: nn.Module
    method: Method
    prepare_inputs: Callable[[Any], jax.Array]
    compute_loss: Callable[[jax.Array, Any], jax.Array]
    dropout_key: jax.Array
    record: Callable[[Any], Any] = capture

    def compute_gradients(
        self, params: Any, batch_stats: Any, batch: Any, held_out: Any
    ) -> tuple[jax.Array, Any, Any, dict[str, Any]]:
        """The loss, its gradient, the new batch statistics and the keywords for `update`."""

        def compute_loss(params: Any, batch: Any, is_recorded: bool) -> tuple[jax.Array, Any]:
            apply = (self.record if is_recorded else record_nothing)(self.model.apply)
            (outputs, mutated), intermediates = apply(
                {"params": params, "batch_stats": batch_stats},
                self.prepare_inputs(batch),
                train=True,
                mutable=["batch_stats"],
                rngs={"dropout": self.dropout_key},
            )
            return self.compute_loss(outputs, batch), (mutated["batch_stats"], intermediates)

        (loss, (new_stats, intermediates)), grads = jax.value_and_grad(compute_loss, has_aux=True)(
            params, batch, self.method.needs_intermediates
        )
        keywords = {"intermediates": intermediates} if self.method.needs_intermediates else {}
        if self.method.needs_held_out:
            keywords["value"] = loss
            keywords["held_out_fn"] = lambda params: compute_loss(params, held_out, False)[0]
        return loss, grads, new_stats, keywords

    def apply(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        params: Any,
        batch_stats: Any,
        opt_state: Any,
        batch: Any,
        held_out: Any,
    ) -> tuple[jax.Array, Any, Any, Any]:
        """The loss, and the new `params`, `batch_stats` and `opt_state`."""
        loss, grads, batch_stats, keywords = self.compute_gradients(
            params, batch_stats, batch, held_out
        )
        updates, opt_state = optimizer.update(grads, opt_state, params, **keywords)
        return loss, optax.apply_updates(params, updates), batch_stats, opt_state


def record_nothing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Has the signature of `capture`, and gives None for the intermediates."""
    return lambda *args, **kwargs: (function(*args, **kwargs), None)
