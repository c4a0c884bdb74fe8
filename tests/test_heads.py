import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from jaxseg.data.codings import CODINGS
from jaxseg.data.task import IGNORED
from jaxseg.models.heads import Head

GLIOMA = Head.of("regions", CODINGS["brats2017"])
AMBIGUOUS = [
    replace(CODINGS["brats2017"], name="merged", regions=(("all", (1, 2, 3)),)),
    replace(CODINGS["brats2017"], name="unscored", regions=(("a", (1,)), ("again", (1,)))),
]


@pytest.mark.parametrize("coding", [*CODINGS.values(), *AMBIGUOUS], ids=lambda coding: coding.name)
def test_every_label_is_recovered_from_its_regions(coding):
    head, classes = Head.of("regions", coding), range(len(coding.classes))
    signs = np.array([[1.0 if k in region else -1.0 for k in classes] for region in head.regions])
    scores = np.asarray(head.class_logits(signs))
    np.testing.assert_array_equal(scores == scores.max(0), np.eye(len(classes), dtype=bool))
    assert {region for _, region in coding.regions} <= set(head.regions)


def test_class_odds_are_those_of_independent_regions():
    logits = np.random.default_rng(0).normal(0, 3, (3, 50))
    p = expit(logits)
    patterns = np.array([[0, 0, 0], [1, 1, 0], [1, 0, 0], [1, 1, 1]], bool)
    likelihood = np.where(patterns[..., None], p, 1 - p).prod(1)
    np.testing.assert_allclose(GLIOMA.class_logits(logits), np.log(likelihood / likelihood[0]), atol=1e-5)


def test_the_error_is_the_largest_over_the_regions():
    logits, labels = np.random.default_rng(0).normal(0, 3, (3, 50)), np.resize([0, 1, 2, 3, IGNORED], 50)
    truth = np.stack([np.isin(labels, region) for region in GLIOMA.regions])
    expected = np.abs(expit(logits) - truth).max(0) * (labels != IGNORED)
    np.testing.assert_allclose(GLIOMA.error(logits, labels), expected, atol=1e-6)


def test_nested_regions_are_thresholded_at_a_half():
    for logits in itertools.product((-4.0, -0.1, 0.1, 4.0), repeat=3):
        if list(logits) == sorted(logits, reverse=True):
            expected = [0, 2, 1, 3][sum(logit > 0 for logit in logits)]
            assert GLIOMA.class_logits(np.array(logits)).argmax() == expected
