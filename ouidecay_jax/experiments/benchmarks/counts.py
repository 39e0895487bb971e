"""What XLA says of a compiled step. These counts have no noise."""

import re
from typing import Any, NamedTuple

_COLLECTIVE = re.compile(r"(all-(reduce|gather|to-all)|reduce-scatter|collective-permute)(-start)?")
_HOST_TRANSFER = re.compile(r'custom_call_target="[^"]*callback|\b(infeed|outfeed|send|recv)\(')
_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}


class Counts(NamedTuple):
    """`flops` and `bytes` take in the costlier branch of a `cond`; the next two leave it out."""

    flops: float
    bytes: float
    kernels: int
    collectives: int
    host_transfers: int
    scratch: int
    peak: int


def count_operations(compiled: Any) -> Counts:
    text, cost, memory = compiled.as_text(), compiled.cost_analysis(), compiled.memory_analysis()
    operations = _list_operations(text)
    buffers = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    return Counts(
        flops=cost["flops"],
        bytes=cost["bytes accessed"],
        kernels=sum(name not in _NO_WORK for name in operations),
        collectives=sum(bool(_COLLECTIVE.fullmatch(name)) for name in operations),
        host_transfers=len(_HOST_TRANSFER.findall(text)),
        scratch=memory.temp_size_in_bytes,
        peak=buffers + memory.temp_size_in_bytes,
    )


def _list_operations(text: str) -> list[str]:
    """The operations of the entry computation, and of its loops and calls, each counted once."""
    computations = re.findall(
        r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL
    )
    bodies = {name: body for _, name, body in computations}

    def list_within(name: str) -> list[str]:
        own = re.findall(r" = .*? ([a-z][a-z-]*)\(", bodies[name])
        entered = re.findall(r"(?:body=| call\(.*to_apply=)%([\w.-]+)", bodies[name])
        return own + [operation for inner in entered for operation in list_within(inner)]

    return list_within(next(name for entry, name, _ in computations if entry))
