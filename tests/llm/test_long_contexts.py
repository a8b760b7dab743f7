"""No tensor grows with the square of the context, or with the context times the vocabulary."""

import json
from pathlib import Path

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from hpcddp.cli import main
from hpcddp.tensors.nested import tensors_in
from hpcddp.workloads.llm import Llm
from tests.llm.test_forward_pass import WINDOWS, assert_as_stock, tuned  # noqa: F401
from tests.llm.tiny import save_model

LONG = {"max_position_embeddings": 1 << 14}
WINDOWED = {"qwen3": WINDOWS | {"sliding_window": 100}, "gemma2": {"sliding_window": 700}}  # SDPA, and eager attention


def write_tokens(count):
    np.save("tokens.npy", np.random.default_rng(0).integers(300, size=count, dtype=np.uint16))
    return "tokens.npy"


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        sizes = [each.untyped_storage().nbytes() // each.itemsize for each in tensors_in(output) if not each.is_meta]
        self.elements = max([self.elements, *sizes])
        return output


@pytest.mark.parametrize("layout", [{}, {"activation_checkpointing": True}], ids=["kept", "recomputed"])
@pytest.mark.parametrize("family", WINDOWED)
def test_a_record_of_several_strips_has_the_stock_model_s_gradients(tuned, family, layout):  # noqa: F811
    workload = Llm(save_model("model", family, **LONG | WINDOWED[family]), write_tokens(1301), context=1300, holdout=0)
    engine = tuned(workload, **layout)
    assert engine.parallel.forward_pass.kernels.attention == "by_record"
    assert_as_stock(engine, workload, default_collate([workload.dataset()[0]]))


@pytest.mark.parametrize("family", WINDOWED)
def test_a_whole_run_with_its_checks_and_evaluation_makes_no_large_tensor(family):
    context, vocabulary = 4608, 4608
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    base = save_model("model", family, vocab_size=vocabulary, **LONG | heads | WINDOWED[family])
    words = f"--workload llm --base-model {base} --data {write_tokens(2 * context + 2)} --context {context} --out run"
    with Largest() as largest:
        assert (
            main(f"{words} --holdout 0.5 --batch-size 1 --steps 1 --replay 1 --activation-checkpointing".split()) == 0
        )
    assert "eval" in json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert context * 32 <= largest.elements < context * context / 4
