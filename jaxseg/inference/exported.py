"""A model as one ONNX file: its networks, and in its metadata how scans are put to them. See docs/export.md."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from jaxtyping import Array, Float
from onnx import helper

import jaxseg
from jaxseg.cleanup import Rule
from jaxseg.data.codings import as_written
from jaxseg.data.prepare import SPACING_TOLERANCE
from jaxseg.errors import UserError, require
from jaxseg.inference import volume, window
from jaxseg.inference.model import Model, Stage
from jaxseg.inference.onnx_graph import OPSET, Graph
from jaxseg.models import Mode
from jaxseg.ops import FORMS, softmax

_WINDOWS = 24
"""So many of the series reach beyond the longest side that jaxseg reads."""
_TOLERANCE = 1e-3


def _probabilities(stages: Sequence[Stage], image: Float[Array, "batch channel x y z"]) -> list[Array]:
    """Each stage's, in the layout of the image."""
    mode, image = Mode(FORMS["plain"], np.float32), jnp.moveaxis(image, 1, -1)
    logits = [volume.one_pass(stage.network, stage.head.width, mode, stage.variables, image) for stage in stages]
    return [softmax(stage.head.class_logits(own)).swapaxes(0, 1) for stage, own in zip(stages, logits, strict=True)]


def _outputs(model: Model) -> dict[str, Stage]:
    """The last stage comes first, for programs that know nothing of cascades."""
    return {"probabilities": model.stages[-1]} | {f"locator_{k}": stage for k, stage in enumerate(model.stages[:-1], 1)}


def metadata(model: Model) -> dict[str, Any]:
    """Nothing here tells of the cases that the model was trained on."""
    task, way = model.task, model.task.preprocessing
    (_, last), *locators = _outputs(model).items()

    def scaling(channel: str) -> Any:
        return asdict(ct) if (ct := way.window(channel)) else "standardise" if way.standardises(channel) else "none"

    def stage(output: str, own: Stage) -> dict[str, Any]:
        return {"output": output, "sliding": own.sliding and asdict(own.sliding), "crop": own.crop and asdict(own.crop)}

    multiple, least, fixed = window.needs(model.stages)
    return {
        "channels": task.channels,
        "classes": task.coding.classes,
        "labels": as_written(task.coding).values,
        "orientation": "RAS",
        "spacing": task.spacing,
        "spacing_tolerance": SPACING_TOLERANCE,
        "preprocessing": way.summary(task.channels),
        "scaling": list(map(scaling, task.channels)),
        "multiple": multiple,
        "least_window": least,
        "windows": None if fixed else [sides.tolist() for sides in islice(window.series(task.spacing), _WINDOWS)],
        "stages": [*(stage(*locator) for locator in locators), stage("probabilities", last)],
        "mirror": False,
        "cleanup": (model.cleanup or Rule()).summary(),
    }


def to_onnx(model: Model) -> bytes:
    """The file's contents, once ONNX Runtime has been seen to answer as JAX does."""
    outputs, notes, graph = _outputs(model), metadata(model), Graph()
    answer, channels = partial(_probabilities, list(outputs.values())), len(model.task.channels)
    refusal = f"{' with '.join({type(stage.network).__name__ for stage in model.stages})} cannot be exported"
    steps = dict(zip("nxyz", (1, *notes["multiple"]), strict=True))
    for axis, (symbol, step) in zip((0, 2, 3, 4), steps.items(), strict=True):
        graph.symbols[symbol] = graph.node("Div", graph.node("Shape", "image", start=axis, end=axis + 1), [step])
    batch, *sides = jax.export.symbolic_shape(",".join(f"{step}*{symbol}" for symbol, step in steps.items()))
    try:
        traced = jax.make_jaxpr(answer)(jax.ShapeDtypeStruct((batch, channels, *sides), np.float32))
    except Exception as error:  # A user's own code may raise anything when a size is not a number.
        cause = str(error).partition("\n")[0]
        raise UserError(f"{refusal}: its code needs to know the batch or the sides of its input ({cause})") from error
    try:
        results = graph.write(traced, ["image"])
    except NotImplementedError as error:
        raise UserError(f"{refusal}: it uses JAX's `{error}` in a way that jaxseg cannot write as ONNX") from error
    graph.prune([graph.node("Identity", result, name=name) for name, result in zip(outputs, results, strict=True)])

    def port(name: str, width: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width, "x", "y", "z"])

    ports = [port("image", channels)], [port(name, stage.head.classes) for name, stage in outputs.items()]
    file = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "jaxseg", *ports, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="jaxseg",
        producer_version=jaxseg.__version__,
    )
    helper.set_model_props(file, {key: json.dumps(value) for key, value in notes.items()})
    contents = file.SerializeToString()

    shape = (2, channels, *window.rounded_up((12, 16, 20), notes["multiple"]))
    image = np.random.default_rng(0).standard_normal(shape, np.float32)
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(answer)(image)
    try:
        found = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"]).run(None, {"image": image})
    except Exception as error:  # Its exceptions have no other base.
        raise UserError(f"{refusal}: ONNX Runtime cannot run it ({error})") from error
    same = all(a.shape == b.shape and abs(a - b).mean() < _TOLERANCE for a, b in zip(found, wanted, strict=True))
    require(same, f"{refusal}: ONNX Runtime's answers differ from JAX's")
    return contents
