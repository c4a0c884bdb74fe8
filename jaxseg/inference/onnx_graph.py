"""A function that JAX has traced with symbolic sizes, written as ONNX nodes. Values go by their names in the graph."""

import ast
import string
from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from onnx import NodeProto, TensorProto, helper, numpy_helper

OPSET = 18

_SAME = {
    name: name.capitalize()
    for name in ["abs", "add", "cos", "div", "erf", "exp", "floor", "log", "max", "min", "mul", "neg", "pow"]
} | {name: name.capitalize() for name in ["and", "not", "or", "sign", "sin", "sqrt", "sub", "tanh"]}
_SAME |= {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}
_SAME |= {"logistic": "Sigmoid", "copy": "Identity", "stop_gradient": "Identity"}
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


class Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.symbols: dict[str, str] = {}
        """The value, one integer, of each symbol in the sizes."""
        self._known: dict[Any, str] = {}

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._known:
            self._known[key] = f"constant_{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def node(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Each input is a name, a list or tuple of sizes, or a constant."""
        names = tuple(
            one if isinstance(one, str) else self.sizes(one) if isinstance(one, list | tuple) else self.constant(one)
            for one in inputs
        )
        if (key := (kind, names, name, repr(attributes))) not in self._known:
            self._known[key] = name or f"{kind}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(kind, names, [self._known[key]], **attributes))
        return self._known[key]

    def sizes(self, sizes: Sequence[Any]) -> str:
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        terms = (ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes)
        return self.node("Concat", *map(self._size, terms), axis=0)

    def _size(self, term: ast.expr) -> str:
        """JAX prints a size as arithmetic on its symbols."""
        match term:
            case ast.Name(symbol):
                return self.symbols[symbol]
            case ast.BinOp(left, operator, right):
                return self.node(_ARITHMETIC[type(operator)], self._size(left), self._size(right))
            case ast.UnaryOp(_, operand):
                return self.node("Neg", self._size(operand))
            case ast.Call(ast.Name("floordiv"), operands):
                a, b = map(self._size, operands)
                return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
            case ast.Call(ast.Name(function), operands):
                return self.node(function.capitalize(), *map(self._size, operands))
        return self.sizes([ast.literal_eval(term)])

    def write(self, traced: Any, inputs: Sequence[str]) -> list[str]:
        """The results of a closed jaxpr. Raises `NotImplementedError` with the name of an operation that it lacks."""
        jaxpr: Jaxpr = traced.jaxpr
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self.constant, traced.consts), *inputs], strict=True))

        def read(value: Any) -> str:
            return (
                self.constant(np.asarray(value.val, getattr(value.aval, "dtype", None)))
                if isinstance(value, Literal)
                else names[value]
            )

        for equation in jaxpr.eqns:
            results = self._equation(equation, *map(read, equation.invars))
            names.update(zip(equation.outvars, [results] if isinstance(results, str) else results, strict=True))
        return list(map(read, jaxpr.outvars))

    def prune(self, outputs: Sequence[str]) -> None:
        """Drop whatever the outputs do not need, such as the heads of deep supervision."""
        needed = set(outputs)
        for node in reversed(self.nodes):
            needed.update(node.input if node.output[0] in needed else ())
        self.nodes = [node for node in self.nodes if node.output[0] in needed]
        self.constants = [constant for constant in self.constants if constant.name in needed]

    def _equation(self, equation: JaxprEqn, x: str = "", *rest: str) -> str | list[str]:
        name, given, node = equation.primitive.name, equation.params, self.node
        shapes: list[Any] = [getattr(value.aval, "shape", ()) for value in equation.invars]
        result: Any = equation.outvars[0].aval
        cast = partial(node, "Cast", to=helper.np_dtype_to_tensor_dtype(result.dtype))
        one = np.ones((), result.dtype)
        match name:
            case _ if name in _SAME:
                return node(_SAME[name], x, *rest)
            case "jit" | "custom_jvp_call" | "custom_vjp_call":
                return self.write(given.get("jaxpr") or given["call_jaxpr"], [x, *rest] if x else [])
            case "rsqrt":
                return node("Reciprocal", node("Sqrt", x))
            case "square" | "integer_pow":
                return node("Pow", x, np.array(given.get("y", 2), result.dtype))
            case "expm1":
                return node("Sub", node("Exp", x), one)
            case "log1p":
                return node("Log", node("Add", x, one))
            case "erfc":
                return node("Sub", one, node("Erf", x))
            case "ne":
                return node("Not", node("Equal", x, *rest))
            case "select_n" if len(rest) == 2:
                return node("Where", x, *reversed(rest))
            case "convert_element_type":
                return cast(x)
            case "dim_as_value":
                return cast(node("Reshape", [given["dim"]], []))
            case "iota":
                count = node("Reshape", [result.shape[given["dimension"]]], [])
                steps = cast(node("Range", np.int64(0), count, np.int64(1)))
                return self._broadcast(steps, [given["dimension"]], result.shape)
            case "broadcast_in_dim":
                return self._broadcast(x, given["broadcast_dimensions"], result.shape)
            case "reshape" | "squeeze":
                return node("Reshape", x, result.shape)
            case "transpose":
                return node("Transpose", x, perm=given["permutation"])
            case "concatenate":
                return node("Concat", x, *rest, axis=given["dimension"])
            case "stack":
                return node("Concat", *(node("Unsqueeze", part, [given["axis"]]) for part in (x, *rest)), **given)
            case "unstack":
                return [node("Gather", x, np.int64(k), **given) for k in range(len(equation.outvars))]
            case "split":
                ends = np.cumsum([0, *given["sizes"]]).tolist()
                return [node("Slice", x, [a], [b], [given["axis"]]) for a, b in pairwise(ends)]
            case "slice":
                axes = list(range(result.ndim))
                return node("Slice", x, given["start_indices"], given["limit_indices"], axes, given["strides"] or "")
            case "pad" if not any(between for *_, between in given["padding_config"]):
                low, high, _ = zip(*given["padding_config"], strict=True)
                return node("Pad", x, low + high, *rest)
            case "gather" if len(shapes[1]) == 1 or len(given["dimension_numbers"].start_index_map) == 1:
                return node("Reshape", self._gather(x, rest[0], len(shapes[1]) == 1, given), result.shape)
            case "reduce_sum" | "reduce_max" | "reduce_min":
                # An axis at a time: a float32 sum of a million voxels in one go loses three digits.
                kind, axes = name.title().replace("_", ""), sorted(given["axes"], reverse=True)
                return reduce(lambda x, axis: node(kind, x, [axis], keepdims=0), axes, x)
            case "dot_general":
                return node(
                    "Einsum", x, *rest, equation=_einsum(len(shapes[0]), len(shapes[1]), given["dimension_numbers"])
                )
            case "conv_general_dilated":
                return self._conv(x, rest[0], shapes[1], given)
            case "reduce_window_max" | "reduce_window_sum" if result.ndim == 5:
                return self._pool(x, name.endswith("max"), given)
        raise NotImplementedError(name)

    def _broadcast(self, x: str, kept: Sequence[int], shape: Sequence[Any]) -> str:
        added = [axis for axis in range(len(shape)) if axis not in kept]
        return self.node("Expand", self.node("Unsqueeze", x, added) if added else x, shape)

    def _gather(self, x: str, indices: str, single: bool, given: dict[str, Any]) -> str:
        """One block, as from indexing with numbers, or whole planes across one axis, as from `take`."""
        node, axes = self.node, given["dimension_numbers"].start_index_map
        indices = node("Cast", indices, to=TensorProto.INT64)
        if not single:
            return node("Gather", x, indices, axis=axes[0])
        x = node("Slice", x, indices, [2**62] * len(axes), axes)
        return node("Slice", x, [0] * len(given["slice_sizes"]), given["slice_sizes"])

    def _conv(self, x: str, kernel: str, shape: Sequence[int], given: dict[str, Any]) -> str:
        """ONNX Runtime cancels the transpositions between one convolution and the next."""
        node, (inputs, weights, outputs) = self.node, given["dimension_numbers"]
        x, (low, high) = node("Transpose", x, perm=inputs), zip(*given["padding"], strict=True)
        options = {"dilations": given["rhs_dilation"], "group": given["feature_group_count"]}
        if max(given["lhs_dilation"]) == 1:
            kernel = node("Transpose", kernel, perm=weights)
            y = node("Conv", x, kernel, pads=low + high, strides=given["window_strides"], **options)
        else:
            space = weights[2:]
            reversed_kernel = node(
                "Slice", kernel, [-1] * len(space), [-(2**62)] * len(space), space, [-1] * len(space)
            )
            kernel = node("Transpose", reversed_kernel, perm=(weights[1], weights[0], *space))
            y = node("ConvTranspose", x, kernel, strides=given["lhs_dilation"], **options)
            full = (np.take(shape, space) - 1) * given["rhs_dilation"]
            y = node("Pad", y, [0, 0, *(low - full), 0, 0, *(high - full)])
        return node("Transpose", y, perm=np.argsort(outputs).tolist())

    def _pool(self, x: str, largest: bool, given: dict[str, Any]) -> str:
        node, sides, (low, high) = self.node, given["window_dimensions"][1:4], zip(*given["padding"][1:4], strict=True)
        options = {"kernel_shape": sides, "strides": given["window_strides"][1:4], "pads": low + high}
        x = node("Transpose", x, perm=(0, 4, 1, 2, 3))
        if largest:
            y = node("MaxPool", x, **options)
        else:
            y = node("Mul", node("AveragePool", x, count_include_pad=1, **options), np.float32(np.prod(sides)))
        return node("Transpose", y, perm=(0, 2, 3, 4, 1))


def _einsum(left_rank: int, right_rank: int, numbers: Any) -> str:
    """`dot_general` gives the batch axes, then the others of each side that it has not summed over."""
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    left, right = string.ascii_lowercase[:left_rank], list(string.ascii_lowercase[-right_rank:])
    for a, b in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        right[b] = left[a]
    alone = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return f"{left},{''.join(right)}->{''.join([*(left[a] for a in left_batch), *alone])}"
