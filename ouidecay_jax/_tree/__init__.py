"""Paths, masks, and the layout from parameters to layer indices."""

from ouidecay_jax._tree.layout import Layout, Parameter, Stacks, parse_stacks
from ouidecay_jax._tree.masks import Mask, check_mask, default_mask
from ouidecay_jax._tree.paths import (
    Path,
    flatten_with_paths,
    format_key,
    format_path,
    iter_prefixes,
    natural_sort_key,
    parse_path,
)

__all__ = [
    "Layout",
    "Mask",
    "Parameter",
    "Path",
    "Stacks",
    "check_mask",
    "default_mask",
    "flatten_with_paths",
    "format_key",
    "format_path",
    "iter_prefixes",
    "natural_sort_key",
    "parse_path",
    "parse_stacks",
]
