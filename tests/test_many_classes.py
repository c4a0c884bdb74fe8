"""Heads and losses with a whole parcellation's classes: NumPy's values, from programs that do not grow with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

from jaxseg import losses
from jaxseg.data.task import IGNORED
from jaxseg.models.heads import Head
from jaxseg.ops import likeliest

CLASSES = 253
REGIONS = (tuple(range(1, 100)), *((k,) for k in range(1, CLASSES)))
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 3, (CLASSES, 300)).astype(np.float32)
LABELS = np.uint8([IGNORED, *RNG.integers(0, CLASSES, 299)])
MASK = LABELS != IGNORED
INSIDE = np.array([np.isin(LABELS, region) for region in REGIONS])


@pytest.mark.parametrize("regions", [(), REGIONS], ids=["classes", "regions"])
def test_heads_and_losses(regions):
    head = Head(CLASSES, regions)

    def everything(logits):
        scores, context = head.class_logits(logits), losses.Context(regions=REGIONS)
        loss = losses.cross_entropy_and_region_dice(scores.T, jnp.array(LABELS), MASK, context)
        return loss, (scores, likeliest(scores), head.error(logits, jnp.array(LABELS)))

    traced = jax.jit(jax.value_and_grad(everything, has_aux=True)).trace(LOGITS)
    assert len(traced.jaxpr.eqns) < CLASSES
    (loss, (scores, predicted, error)), _ = traced.lower().compile()(LOGITS)

    expected = np.array([LOGITS[[k in r for r in REGIONS]].sum(0) for k in range(CLASSES)]) if regions else LOGITS
    p = softmax(expected.astype(float), 0)
    true = p[LABELS % CLASSES, range(300)]
    pairs = zip((p[list(region)].sum(0)[MASK] for region in REGIONS), INSIDE[:, MASK], strict=True)
    gaps = sum(1 - 2 * (a * b).sum() / (a.sum() + b.sum()) for a, b in pairs)
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    np.testing.assert_array_equal(predicted, expected.argmax(0))
    np.testing.assert_allclose(error, MASK * (abs(expit(LOGITS) - INSIDE).max(0) if regions else 1 - true), atol=1e-5)
    np.testing.assert_allclose(loss, -np.log(true[MASK]).mean() + gaps / 2, rtol=1e-4)
