"""Counting what a compiled GPU program does, from its optimised HLO."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\(([^)]*)\)(.*)$", re.M)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_KERNELS = ("fusion", "custom-call", "copy", "sort")
_KINDS = {"transpose": "transpositions", "reduce": "reductions"}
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


def count(text: str) -> dict[str, Any]:
    """Of the computation that holds the most convolutions: one step, or one window. Inner loops are not followed."""
    bodies = {
        name: list(map(_Instruction._make, _INSTRUCTION.findall(body))) for name, body in _COMPUTATION.findall(text)
    }

    def inside(each: _Instruction) -> list[_Instruction]:
        """It, and what it wraps if it is a fusion or an asynchronous start."""
        called = re.search(r"calls=%([^\s,]+)", each.attributes)
        return [each, *bodies.get(called[1], ())] if called else [each]

    def convolves(each: _Instruction) -> bool:
        """Some versions of XLA call cuDNN directly, and others through a fusion."""
        return "__cudnn" in each.attributes or any(part.operation == "convolution" for part in inside(each)[1:])

    instructions = max(bodies.values(), key=lambda body: (sum(map(convolves, body)), len(body)))
    sizes = {each.name: each.size for each in instructions}
    convolutions = [each for each in instructions if convolves(each)]
    # Anything much larger than the activations is the pool of scans, of which a kernel reads a few patches.
    largest = 2 * max((each.size for each in convolutions), default=math.inf)
    kernels, moved = Counter[str](), Counter[str]()
    for each in instructions:
        if each.operation in _KERNELS:
            read = [sizes.get(name, 0) for name in re.findall(r"%([^\s,]+)", each.operands)]
            named = (kind for word, kind in _KINDS.items() if word in each.name)
            kind = "convolutions" if convolves(each) else next(named, "other")
            kernels[kind] += 1
            moved[kind] += each.size + sum(size for size in read if size <= largest)
    collectives = [each for each in instructions if _COLLECTIVE.fullmatch(inside(each)[-1].operation)]
    collectives = [each for each in collectives if not each.operation.endswith("done")]
    return {
        "kernels": kernels.total(),
        "bytes": moved.total(),
        "by_kind": {kind: {"kernels": kernels[kind], "bytes": size} for kind, size in moved.most_common()},
        "convolutions": len(convolutions),
        "channels_first": sum("dim_labels=bf" in str(inside(each)) for each in convolutions),
        "collectives": len(collectives),
        "blocking": sum('"is_sync":true' in each.attributes or "start" not in each.operation for each in collectives),
        "inner_loops": sum(each.operation == "while" for each in instructions),
    }
