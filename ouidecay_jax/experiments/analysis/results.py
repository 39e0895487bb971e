"""Result files: figures as JSON, with the command, commit and hardware that produced them."""

import importlib.metadata
import json
import math
import os
import platform
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ouidecay_jax.experiments.files import write_atomically

_LIBRARIES = ("ouidecay_jax", "jax", "jaxlib", "flax", "optax", "numpy")
_SOURCE_ROOT = Path(__file__).parents[3]


def describe_hardware() -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")  # `platform.processor` gives no model on Linux.
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "cpu": model[1] if model else platform.processor(),
        "cpu_cores": os.cpu_count(),
        "jax": jax.__version__,
    }


def write_results(path: Path, arguments: Sequence[str], figures: Mapping[str, Any]) -> None:
    """`arguments` is the command line. A path in it is reduced to its last component."""
    if jax.process_index() > 0:
        return
    versions = {name: _find_version(name) for name in _LIBRARIES}
    document = {
        "command": shlex.join(["ouidecay", *map(_remove_directories, arguments)]),
        "commit": _find_commit(),
        **describe_hardware(),
        "versions": {"python": platform.python_version(), **versions},
        **figures,
    }
    write_atomically(path, (json.dumps(_convert_to_json(document), indent=1) + "\n").encode())


def _remove_directories(argument: str) -> str:
    flag, separator, value = argument.partition("=") if argument[:2] == "--" else ("", "", argument)
    return flag + separator + (Path(value).name or value)


def _find_version(name: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=name)), None)


def _find_commit() -> str | None:
    """None unless the package runs from a checkout."""
    if not (_SOURCE_ROOT / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=_SOURCE_ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _convert_to_json(value: Any) -> Any:
    """Named tuples become objects, and non-finite numbers null, as JSON has neither."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _convert_to_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
