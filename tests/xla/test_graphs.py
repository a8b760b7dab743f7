"""What the graphs that Neuron's compiler would get are made of."""

import json
import re
import sys

import torch
import torch_xla
from torch import nn

import hpcddp
from hpcddp.parallel.recompute import checkpoint_activations
from tests.launching import environment, run


def test_no_checks_graph_is_larger_than_a_microbatchs_or_takes_a_remainder(tmp_path):
    """The documented 8B job, with 8 of its 32 layers."""
    smaller = ["--sizes", '{"num_hidden_layers": 8}', "--tensor-parallel", "32", "--global-batch-size", "16"]
    command = [sys.executable, "-m", "benchmarks.trace_xla", "--json", *smaller, "--microbatches", "4"]
    done = run(command, tmp_path, environment(), timeout=500)
    assert done.status == 0, done
    graphs = json.loads(done.output.rpartition("RESULT")[2].splitlines()[0])
    assert not any(size["remainders"] for sizes in graphs.values() for size in sizes)
    for measure in ("operations", "tiles"):
        largest = {purpose: max(size[measure] for size in sizes) for purpose, sizes in graphs.items()}
        checks = [largest[purpose] for purpose in ("digests", "replay", "reference", "the rest")]
        assert max(checks) <= largest["microbatch"], (measure, largest)
    assert graphs["evaluation"] and graphs["update"]
    assert all(size["kernels"] for size in graphs["evaluation"]), "attention has fallen back to masks"


def test_a_recomputed_block_casts_its_weights_anew_behind_a_barrier():
    with hpcddp.init(backend="xla") as world:
        model = nn.Linear(5, 7, bias=False).to(world.device)
        checkpoint_activations(world.backend, model)
        with torch.autocast("xla", torch.bfloat16):
            output = model(torch.ones(3, 5).to(world.device).requires_grad_())
        inputs = output.grad_fn.saved_tensors[1]
        output.float().square().sum().backward()
        hlo = torch_xla._XLAC._get_xla_tensors_hlo([inputs.grad, model.weight.grad])
        world.backend.end_step()
    sources = re.findall(r"bf16\[7,5\]\S* convert\((?:\S+ )?%?([a-z-]+\d*)", hlo)
    assert len(sources) == 2 and "get-tuple-element" in sources, "one cast of the weight, and one of a barrier's result"
