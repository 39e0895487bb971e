"""Keeps per-layer values equal on all devices: under `pmap`, `shard_map` and explicit sharding."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

AxisName = Hashable | tuple[Hashable, ...] | None


def resolve_batch_axes(axis_name: AxisName, values: Any) -> tuple[Hashable, ...]:
    """The mapped axes to sum over, once it is sure that no other one splits `values`."""
    mesh = jax.sharding.get_abstract_mesh()
    names: tuple[Hashable, ...]
    if axis_name is None:
        names, missing_axes = (), list(mesh.manual_axes)
    else:
        names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        varying = {axis for leaf in jax.tree.leaves(values) for axis in _get_varying_axes(leaf)}
        # With nothing marked as varying, JAX is not tracking it, and any axis may split them.
        candidate_axes = varying or mesh.manual_axes
        missing_axes = [a for a in candidate_axes if names and a not in names and mesh.shape[a] > 1]
    for name in names:
        try:
            jax.lax.axis_size(name)
        except NameError:
            raise ValueError(
                f"`axis_name` is {name!r}, but no `pmap`, `shard_map` or `vmap` binds that name "
                "here. Under `jit`, leave it out: a sharded batch is counted whole anyway."
            ) from None
    if missing_axes:
        raise ValueError(
            f"Under `pmap` or `shard_map`, this optimizer's `axis_name` leaves out {missing_axes}, "
            "so each replica would see a part of the batch and reach its own decay. Build the "
            "optimizer with `axis_name=` every axis that splits the batch. If an axis splits the "
            "model, update outside `shard_map`. For independent runs, pass `axis_name=()`."
        )
    return names


def _get_varying_axes(leaf: Any) -> frozenset[Hashable]:
    return jax.typeof(leaf).manual_axis_type.varying


def compute_replicated[T](function: Callable[..., T], *args: Any) -> T:
    """Calls `function` with explicit mesh axes left to the compiler, and replicates its result.

    Under explicit sharding, most reshapes, slices and products of a sharded array would raise.
    """
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        wrap = jax.sharding.auto_axes(axes=mesh.explicit_axes, out_sharding=jax.P())
        return wrap(function)(*args)
