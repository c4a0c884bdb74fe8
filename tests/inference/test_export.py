"""The manual's script, on exported models, against `predict`."""

import re
import sys
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import nibabel
import numpy as np
import onnx
import onnxruntime
import pytest

from jaxseg.commands import export, predict
from jaxseg.data import codings, nifti, phantoms, prepare, restore
from jaxseg.data.preprocessing import Preprocessing, Window
from jaxseg.errors import UserError
from jaxseg.inference import exported, onnx_graph
from jaxseg.inference.exported import to_onnx
from jaxseg.inference.model import Crop, Model, Stage
from jaxseg.inference.segmenter import Segmenter
from jaxseg.inference.volume import Sliding
from jaxseg.models import DeepMedic, HighResNet, Mode, Network, UNet, VNet
from jaxseg.models.layers import variable_shapes
from jaxseg.ops import FORMS
from jaxseg.storage import models
from tests.support import ROOT, team

pytestmark = pytest.mark.usefixtures("unoptimised")
TASK = phantoms.TASK


def script(model, out, paths, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.DOTALL)
    monkeypatch.setattr(sys, "argv", ["segment.py", *map(str, (model, out, *paths))])
    exec(code, {})
    return nibabel.load(out)


def assert_agree(got, want):
    assert len(np.unique(want)) > 1
    assert 2 * np.sum((got == want) & (want > 0)) >= 0.999 * (np.count_nonzero(got) + np.count_nonzero(want))


def stage(network, caution=0, **options):
    """With random weights, whose answers lie near a boundary between classes all over the brain."""
    rng, bare = np.random.default_rng(0), Stage(network, None, TASK.coding, "float32", **options)

    def fill(path, leaf):
        spread = 2 / np.sqrt(np.prod(leaf.shape[:-1])) if path[-1].key == "kernel" else 0.1
        return np.float32(rng.normal(path[-1].key in ("var", "scale"), spread, leaf.shape))

    variables = jax.tree.map_with_path(fill, variable_shapes(network, 4, bare.head.width))
    if caution:
        variables["params"]["classifier"]["bias"][0] += caution
    return replace(bare, variables=variables)


def test_a_run_is_exported_and_the_script_gives_predicts_mask(tiny_run, phantom_folder, tmp_path, monkeypatch):
    case, file = phantom_folder / "phantom_000", tmp_path / "model.onnx"
    assert export.main([str(tiny_run), "--out", str(file)]) == 0
    onnx.checker.check_model(file, full_check=True)
    assert b"phantom" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    (answer,) = session.run(None, {"image": np.ones((3, 4, 2, 6, 4), np.float32)})
    assert answer.shape == (3, 4, 2, 6, 4) and np.allclose(answer.sum(1), 1)

    model = models.load(tiny_run)
    models.save(replace(model, stages=(replace(model.stages[0], precision="float32"),)), tmp_path / "exact")
    assert predict.main([str(case), "--model", str(tmp_path / "exact"), "--raw", "--out", str(tmp_path)]) == 0
    want = nibabel.load(tmp_path / "phantom_000.nii.gz")
    paths = [case / f"phantom_000_{name}.nii.gz" for name in TASK.channels]
    got = script(file, tmp_path / "mask.nii.gz", paths, monkeypatch)
    assert np.array_equal(got.affine, want.affine)
    assert_agree(np.asarray(got.dataobj), np.asarray(want.dataobj))


MIXED = Preprocessing(windows=(Window("t1", -200, 900, 300, 250),), unscaled=("t2",))
THICK = UNet((4, 4, 4), (0,), "batch", 1, strided_stem=True, thickness=(0, 0, 2), halvings=(2, 1, 0))
CASES = {
    "DeepMedic": lambda: Model(TASK, (stage(DeepMedic((3,), (6,))),)),
    "HighResNet, on CT": lambda: Model(replace(TASK, preprocessing=MIXED), (stage(HighResNet((3, 6), 1, 4)),)),
    "instance norm, sliding": lambda: Model(
        TASK, (stage(UNet((4, 4), (0,)), outputs="regions", sliding=Sliding((16, 12, 32), 0.3)),)
    ),
    "no norm": lambda: Model(TASK, (stage(UNet((4,), (1,), "none", strided_stem=True)),)),
    "thick slices": lambda: Model(replace(TASK, spacing=(1, 1, 3)), (stage(THICK),)),
    "cascade": lambda: Model(
        TASK,
        (
            stage(VNet((2,), append_channel=0), caution=13, crop=Crop(4, 1), least_window=(24, 16, 24)),
            stage(VNet((3, 4)), least_window=(24, 16, 24)),
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_script_follows_predict_on_a_turned_scan_of_another_spacing(name, tmp_path, monkeypatch):
    model, rng = CASES[name](), np.random.default_rng(1)
    affine = np.array([[0, -1.3, 0, 4], [0, 0, 0.8, -9], [-1.005, 0, 0, 2], [0, 0, 0, 1]])
    subject, paths = phantoms.subject(0, (21, 18, 27)), [tmp_path / f"{channel}.nii.gz" for channel in TASK.channels]
    for index, path in enumerate(paths):
        blank = -1000 * bool(model.task.preprocessing.window(TASK.channels[index])) or 50 * (index == 0)
        values = np.where(subject.brain, 100 * np.float32(subject.image[..., index]) + rng.uniform(500, 600), blank)
        nifti.write(path, np.pad(np.float32(values), (1, 4), constant_values=blank), affine)
    frame = prepare.Frame.of(dict(zip(TASK.channels, map(nifti.read_header, paths), strict=True)), model.task)
    mirror, notes = "sliding" in name, exported.metadata(model)
    monkeypatch.setattr(exported, "metadata", lambda _: notes | {"mirror": mirror})
    ((scan, found),) = Segmenter([model], team(1), mirror, form="plain").segment(
        [prepare.scan_of("case", frame, model.task)]
    )

    (tmp_path / "model.onnx").write_bytes(to_onnx(model))
    got = script(tmp_path / "model.onnx", tmp_path / "mask.nii.gz", paths, monkeypatch)
    assert_agree(np.asarray(got.dataobj), codings.encode(restore.labels_on_grid(found.labels, scan), TASK.coding))


class Own(Network):
    multiple = 2

    @nn.compact
    def __call__(self, image, classes, mode):
        fine = nn.gelu(nn.GroupNorm(2)(nn.Conv(4, (3, 1, 3), feature_group_count=2)(image)))
        coarse = nn.elu(nn.Conv(4, (3, 3, 3), 2)(fine)) + nn.avg_pool(fine, (2, 2, 2), (2, 2, 2))
        gate, shift = jnp.split(nn.Dense(8)(coarse.mean((1, 2, 3), keepdims=True)), 2, -1)
        up = nn.ConvTranspose(4, (3, 2, 4), (2, 2, 2))(nn.leaky_relu(coarse * nn.sigmoid(gate) + shift))
        repeated = jax.image.resize(nn.LayerNorm()(coarse), fine.shape, "nearest")
        return nn.Dense(classes)(jnp.concatenate([fine[..., 1:3], up, repeated], -1))


def test_a_network_of_flaxs_own_layers_answers_alike_at_another_size():
    own, image = stage(Own()), np.random.default_rng(0).standard_normal((3, 6, 2, 10, 4), np.float32)
    session = onnxruntime.InferenceSession(to_onnx(Model(TASK, (own,))))
    (got,) = session.run(None, {"image": np.moveaxis(image, -1, 1)})
    want = jax.jit(lambda: nn.softmax(Own().apply(own.variables, image, 4, Mode(FORMS["plain"]))))()
    np.testing.assert_allclose(np.moveaxis(got, 1, -1), want, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda x: jnp.sort(x, -1), "JAX's `sort`"),
        (lambda x: x * np.linspace(0, 1, x.shape[3])[:, None], "needs to know the batch or the sides"),
        (jnp.tanh, "answers differ"),
    ],
)
def test_a_network_that_cannot_be_written_is_refused(body, cause, monkeypatch):
    class Odd(Network):
        def __call__(self, image, classes, mode):
            return body(image)

    monkeypatch.setitem(onnx_graph._SAME, "tanh", "Sin")
    with pytest.raises(UserError, match=f"Odd cannot be exported: .*{cause}"):
        to_onnx(Model(TASK, (Stage(Odd(), {}, TASK.coding),)))


def test_the_extra_is_named_and_no_other_file_is_overwritten(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"ends in \.onnx"):
        export.main([str(tmp_path), "--out", str(tmp_path / "weights.npz")])
    monkeypatch.delitem(sys.modules, "jaxseg.inference.exported")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match=r"jaxseg\[export\]"):
        export.main([str(tmp_path), "--out", str(tmp_path / "model.onnx")])
