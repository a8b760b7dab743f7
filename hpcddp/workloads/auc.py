"""The area under the ROC curve, for `arrays`, which does not need scikit-learn."""

import math

import torch
from torch import Tensor


def binary_auc(scores: Tensor, positive: Tensor) -> float:
    """The chance that a positive sample scores above a negative one, with ties counting half. NaN without both."""
    ups, downs = scores[positive], scores[~positive].sort().values
    if not len(ups) or not len(downs) or scores.isnan().any():
        return math.nan
    beaten = torch.searchsorted(downs, ups).sum() + torch.searchsorted(downs, ups, right=True).sum()
    return int(beaten) / (2 * len(ups) * len(downs))


def auc(logits: Tensor, classes: Tensor) -> float:
    """The mean over the classes that occur, each against the rest. For two classes, both have the same."""
    logits, areas = logits.double(), []
    for own in classes.unique().tolist():
        # The log-odds order the samples as the probabilities do, and never round to a tie at 1.
        others = logits.index_fill(1, torch.tensor([own]), -math.inf).logsumexp(1)
        areas.append(binary_auc(logits[:, own] - others, classes == own))
    return math.fsum(areas) / len(areas)
