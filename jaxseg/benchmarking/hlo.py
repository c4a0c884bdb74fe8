"""Counting what a compiled GPU program does, from its optimised HLO."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\(([^)]*)\)(.*)$", re.M)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_KERNELS = ("fusion", "custom-call", "copy", "sort")
_COLLECTIVE = re.compile(r"(all-(reduce|gather|to-all)|reduce-scatter|collective-permute)(-start)?")


class _Instruction(NamedTuple):
    name: str
    shapes: str
    operation: str
    operands: str
    attributes: str

    @property
    def size(self) -> int:
        """Of the results, in bytes."""
        arrays = _ARRAY.findall(self.shapes)
        return sum(math.prod(map(int, re.findall(r"\d+", sides))) * int(bits or 8) // 8 for bits, sides in arrays)

    @property
    def kind(self) -> str:
        if "__cudnn" in self.attributes:
            return "convolutions"
        return "transpositions" if "transpose" in self.name else "reductions" if "reduce" in self.name else "other"


def count(text: str) -> dict[str, Any]:
    """Of the computation that holds the most convolutions: one step, or one window. Inner loops are not followed."""
    computations = dict(_COMPUTATION.findall(text))
    body = max(computations.values(), key=lambda body: (body.count("__cudnn"), len(body)))
    instructions = list(map(_Instruction._make, _INSTRUCTION.findall(body)))
    sizes = {each.name: each.size for each in instructions}
    convolutions = [each for each in instructions if each.kind == "convolutions"]
    # Anything much larger than the activations is the pool of scans, of which a kernel reads a few patches.
    largest = 2 * max((each.size for each in convolutions), default=math.inf)
    kernels, moved = Counter[str](), Counter[str]()
    for each in instructions:
        if each.operation in _KERNELS:
            read = [sizes.get(name, 0) for name in re.findall(r"%([^\s,]+)", each.operands)]
            kernels[each.kind] += 1
            moved[each.kind] += each.size + sum(size for size in read if size <= largest)

    def operation(each: _Instruction) -> str:
        """An asynchronous wrapper stands for the operation that it calls."""
        called = re.search(r"calls=%([^\s,]+)", each.attributes) if each.operation == "async-start" else None
        return _INSTRUCTION.findall(computations[called[1]])[-1][2] if called else each.operation

    collectives = [each for each in instructions if _COLLECTIVE.fullmatch(operation(each))]
    return {
        "kernels": kernels.total(),
        "bytes": moved.total(),
        "by_kind": {kind: {"kernels": kernels[kind], "bytes": size} for kind, size in moved.most_common()},
        "convolutions": len(convolutions),
        "channels_first": sum("dim_labels=bf" in each.attributes for each in convolutions),
        "collectives": len(collectives),
        "blocking": sum('"is_sync":true' in each.attributes or "start" not in each.operation for each in collectives),
        "inner_loops": sum(each.operation == "while" for each in instructions),
    }
