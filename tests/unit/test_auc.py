import math

import pytest
import torch
from sklearn.metrics import roc_auc_score

from hpcddp.workloads.auc import auc


@pytest.mark.parametrize("classes", [2, 5])
def test_auc_is_scikit_learns_with_ties_too(classes):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(20, classes, generator=generator).repeat(10, 1)
    targets = torch.randint(classes, (200,), generator=generator)
    probabilities = logits.double().softmax(1)
    wanted = roc_auc_score(targets, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr")
    assert auc(logits, targets) == pytest.approx(wanted, rel=1e-12)
    assert math.isnan(auc(logits, targets * 0)) and math.isnan(auc(logits * math.nan, targets))
