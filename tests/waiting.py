"""Trains on an accelerator, and fails if a step between checks waits for it. Run it on every rank:

    python -m tests.waiting BACKEND plain|llm FOLDER

Nothing here imports torch before hpcddp has, which Neuron needs.
"""

import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

import hpcddp
from hpcddp.cli import main

STEPS = "--steps 5 --parity-every 100 --clip-norm 0.5 --microbatches 2 --batch-size 4 --checkpoint-every off"
LAYOUTS = ["ddp", "zero1", "fsdp --activation-checkpointing --precision bf16"]


@contextmanager
def noting_waits(device):
    """Gives a list with the stack of each operator that reads from the device, or copies to it and blocks."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    found, aten = [], torch.ops.aten
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

    def places(values):
        return {each.device.type for each in tree_leaves(values) if isinstance(each, torch.Tensor)}

    def waits(operator, args, kwargs, result):
        given, made = places((args, kwargs)), places(result)
        if operator is aten.index.Tensor:  # whose shape depends on values only with a mask
            return device.type in places([each for each in args[1] if each is not None and each.dtype == torch.bool])
        if device.type in given and ("cpu" in made or needs_values.intersection(getattr(operator, "tags", ()))):
            return operator is not aten.repeat_interleave.Tensor or kwargs.get("output_size") is None
        copies = operator.name() in ("aten::_to_copy", "aten::copy_") and "cpu" in given and device.type in made
        return copies and not (kwargs.get("non_blocking") or args[2:] == (True,))

    class Noting(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if waits(operator, args, kwargs or {}, result):
                found.append(f"{operator}\n{''.join(traceback.format_stack(limit=9)[:-1])}")
            return result

    with Noting():
        yield found


@contextmanager
def forbidding_waits(device):
    import torch

    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    with noting_waits(device) as found:
        torch.ones(1, device=device).item(), torch.ones(1, device=device).tolist(), torch.ones(1).to(device)
        assert len(found) == 3, "it must notice a read, and a copy that blocks"
        found.clear()
        yield
    assert not found, f"{len(found)} waits:\n" + "\n".join(dict.fromkeys(found))


def train(backend, words, out):
    from hpcddp.training.trainer import Trainer

    take_step, guarded = Trainer.take_step, []

    def take_guarded_step(trainer, microbatches, check):
        step = trainer.engine.steps + 1
        if check or trainer.monitor.is_due(step):
            return take_step(trainer, microbatches, check)
        guarded.append(step)
        with forbidding_waits(trainer.device):
            take_step(trainer, microbatches, check)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "take_step", take_guarded_step)
        assert main(["--backend", backend, "--out", str(out), *f"{STEPS} {words}".split()]) == 0
    assert guarded == [2, 3, 4]


def train_under_each_layout(backend, workload, folder):
    with hpcddp.init(backend=backend) as world:
        layouts, words = LAYOUTS, "--workload tests.workloads:Odd --optimizer adamw"
        if workload == "llm":
            from tests.llm import tiny

            def write():
                return tiny.save_model(folder / "base"), tiny.write_lines(tiny.RECORDS * 20, folder / "chat.jsonl")

            words = "--workload llm --context 64 --base-model {} --data {}".format(*world.job.channel.on_root(write))
            layouts = [*LAYOUTS, "ddp --lora-rank 2"]
    for number, layout in enumerate(layouts):
        train(backend, f"{words} --eval-every 0 --strategy {layout}", folder / f"run-{number}")


if __name__ == "__main__":
    train_under_each_layout(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
