from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from hpcddp.workloads import loading

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor


@dataclass
class Base:
    depth: int | None = None
    prior: Tensor | None = None


@dataclass
class Annotated(Base):
    data: Path | None = None
    widths: Sequence[int] = ()
    scale: float | Tensor = 1.0


def test_an_annotation_for_the_type_checker_spoils_no_other():
    workload = loading.instantiate(Annotated, "--depth 3 --data x --widths 4,5 --scale 2".split(), [])
    assert workload == Annotated(3, None, Path("x"), (4, 5), 2.0)


@pytest.mark.parametrize(
    "methods, meant",
    [
        ({"metric": lambda self: 0}, ["metrics()"]),
        ({"optimiser": lambda self: 0, "val_dataset": lambda self: 0}, ["optimizer()", "eval_dataset()"]),
        ({"configure_optimizers": lambda self: 0}, ["optimizer()"]),
        ({"schedule": lambda self: 0}, ["scheduler()"]),
        ({"metric": lambda self: 0, "metrics": lambda self: 0}, []),
        ({"layer": lambda self: 0, "model": lambda self: [self.layer() for _ in "ab"]}, []),
        ({"tokenize": lambda self: 0, "metric": "accuracy"}, []),
    ],
)
def test_a_nearly_right_method_gets_a_warning(methods, meant, monkeypatch):
    warnings = []
    monkeypatch.setattr(loading.log, "warning", warnings.append)
    loading.warn_of_misnamed_methods(type("Mine", (Base,), methods))
    assert [text.partition("did you mean ")[2][:-1] for text in warnings] == meant
