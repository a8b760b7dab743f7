"""Trains a tiny checkpoint of each family on each layout, and compares its export with plain transformers.

mpiexec -n 4 python -m tests.llm.sweep [popular | others | FAMILY ...] [--layouts fsdp,tensor2]
"""

import argparse
import io
import json
import os
import sys
import tempfile
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch.nn import functional as F
from transformers.models.auto import modeling_auto

from hpcddp.cli import main
from hpcddp.config.options import Options
from hpcddp.data.order import samples_at
from hpcddp.export.run import export
from hpcddp.workloads.llm import Llm
from hpcddp.world import join_job
from tests.llm.bases import read
from tests.llm.checkpoints import POPULAR, load_published, save_published
from tests.llm.family_page import page
from tests.llm.tiny import RECORDS, write_lines

STEPS, BATCH, CLIP, RATE, CONTEXT, TOLERANCE = 5, 4, 0.05, 0.5, 64, 1e-5
LAYOUTS = {
    "ddp": "--strategy ddp",
    "fsdp": "--strategy fsdp",
    "tensor2": "--tensor-parallel 2",
    "tensor4": "--tensor-parallel 4",
    "sequence": "--tensor-parallel 2 --sequence-parallel",
    "stages": "--stages 2",
}
_CUT_SHORT = "the launch ended here"


class Outcome(NamedTuple):
    verdict: str  # matches, refused or WRONG
    detail: str  # the largest difference, or the message
    packed: bool = True
    log: str = ""


def record_loss(model, tokens, trained):
    """One record by itself, with no mask or padding. Its router loss counts once for each trained token."""
    tokens, trained = torch.from_numpy(tokens).long(), torch.from_numpy(trained[1:])
    coefficient = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    asked = {"output_router_logits": True} if coefficient else {}
    output = model(input_ids=tokens[None, :-1], use_cache=False, **asked)
    total = F.cross_entropy(output.logits[0][trained], tokens[1:][trained], reduction="sum")
    router = getattr(output, "aux_loss", None) if coefficient else None
    return total if router is None else total + coefficient * router * trained.sum()


@cache
def train_plainly(base, data, packed):
    """The published class's state after the steps. It takes only each batch's records from hpcddp."""
    rows, model = Llm(base, data, context=CONTEXT, holdout=0, pack=packed).rows[0], load_published(base).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)
    for step in range(STEPS):
        indices = samples_at(np.arange(step * BATCH, (step + 1) * BATCH), 1234, len(rows))
        records = [record for index in indices for record in rows.records(int(index))]
        optimizer.zero_grad()
        total = sum(record_loss(model, *record) for record in records)
        (total / sum(trained[1:].sum() for _, trained in records)).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP, "the clipping must bite"
        optimizer.step()
    return model.state_dict()


def compare(job, folder, family, layout, plain=None, **changes):
    """Every rank must call it, with the same folder. A family's checkpoint is saved there unless it is there already.

    `plain` is the checkpoint that transformers starts from, if that is another.
    """
    base, data = folder / family, folder / "data.jsonl"
    job.channel.on_root(lambda: (base.exists() or save_published(base, family, **changes), write_lines(RECORDS, data)))
    for packed in (True, False):
        run = Path(job.channel.on_root(lambda: tempfile.mkdtemp(dir=folder))) / "run"
        words = f"--workload llm --base-model {base} --data {data} --context {CONTEXT} --holdout 0 --backend cpu "
        words += f"--steps {STEPS} --global-batch-size {BATCH} --lr {RATE} --momentum 0.9 --clip-norm {CLIP} "
        words += f"--schedule constant --checkpoint-every off --out {run} {layout} {'' if packed else '--no-pack'}"
        with redirect_stderr(io.StringIO()) as printed, redirect_stdout(printed):
            try:
                status = main(words.split())
            except SystemExit as leaving:
                status = leaving.code
            except Exception:
                if job.size > 1:  # the other ranks may be waiting for this one
                    raise
                status, _ = 1, traceback.print_exc()
        log = "".join(job.channel.allgather(printed.getvalue()))
        if status != 2 or "add --no-pack" not in log:
            break
    if status:
        message = log.partition("hpcddp: error: ")[2].strip() or log[-1500:]
        return Outcome("refused" if status == 2 else "WRONG", message.replace(f"{folder}/", ""), packed, log)
    verdict, detail = job.channel.on_root(lambda: _judge(run, str(plain or base), str(data), packed))
    return Outcome(verdict, detail, packed, log)


def _judge(run, base, data, packed):
    try:
        export(run, run.with_name("export"))
        found = load_published(run.with_name("export"))
    except Exception as error:
        return "WRONG", f"its export: {error!r}"
    expected = train_plainly(base, data, packed)
    classes = [read(f"{each}/config.json")["architectures"] for each in (base, found.name_or_path)]
    gap, key = max((float((value - expected[key]).abs().max()), key) for key, value in found.state_dict().items())
    return "matches" if gap < TOLERANCE and classes[0] == classes[1] else "WRONG", f"{gap:.1e} in {key}"


def other_families():
    """Each that ships a tensor plan or has a tower, and is not popular."""
    names = {**modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES}
    configs = {name: transformers.CONFIG_MAPPING[name] for name in sorted(names) if name in transformers.CONFIG_MAPPING}
    known = [name for name, kind in configs.items() if kind.base_model_tp_plan or "text_config" in kind.sub_configs]
    return [name for name in known if name not in POPULAR]


def _can_judge(folder, family):
    """Whether transformers alone trains a tiny model of the family, and draws no random numbers meanwhile."""
    try:
        model = load_published(save_published(folder / family, family)).train()
        before = torch.get_rng_state()
        record_loss(model, np.arange(10, 30), np.ones(20, bool)).backward()
    except Exception as error:  # any at all: it may not like these sizes
        print(f"{family}: not built ({str(error).strip()[:200]!r})", flush=True)
        return False
    return torch.equal(before, torch.get_rng_state())


def sweep(families, layouts, results):
    """Adds to the `results` of earlier launches, so that one which was cut short can be taken up again."""
    job, table = join_job(Options()), json.loads(results.read_text()) if results and results.exists() else {}

    def note(family, name, outcome):
        table[family] |= {name: outcome[:3]} if name else {}
        if results and job.rank == 0:
            results.write_text(json.dumps(table, indent=1))

    with tempfile.TemporaryDirectory() as own:
        folder = Path(job.channel.broadcast(own))
        os.environ["HPCDDP_CACHE"], os.fsync = str(folder / "cache"), lambda descriptor: None
        done = [family for family, row in table.items() if _CUT_SHORT not in (each[1] for each in row.values())]
        for family in [family for family in families if family not in done]:
            table[family] = {}
            for name in layouts if job.channel.on_root(partial(_can_judge, folder, family)) else ():
                note(family, name, Outcome("WRONG", _CUT_SHORT))
                outcome = compare(job, folder, family, LAYOUTS.get(name, name))
                note(family, name, outcome)
                if job.rank == 0:
                    print(family, name, "" if outcome.packed else "unpacked", *outcome[:2], flush=True)
            note(family, None, None)
        job.channel.barrier()
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="+")
    parser.add_argument("--layouts", default=",".join(LAYOUTS), help="names of the table's columns, or flags of train")
    parser.add_argument("--results", type=Path, help="a JSON file of what has been found, which is kept up to date")
    parser.add_argument("--page", type=Path, help="write the table of all results to this file")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    groups = {"popular": POPULAR, "others": other_families() if "others" in given.families else []}
    names = [name for each in given.families for name in groups.get(each, [each])]
    found = sweep(list(dict.fromkeys(names)), given.layouts.split(","), given.results)
    if given.page and join_job(Options()).rank == 0:
        given.page.write_text(page(found, LAYOUTS))
    sys.exit(any(outcome[0] == "WRONG" for row in found.values() for outcome in row.values()))
