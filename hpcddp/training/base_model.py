"""The model that a run starts from, where its workload is the llm one or a subclass of it."""

import sys
from pathlib import Path
from typing import Any

from hpcddp.launch.job import Job
from hpcddp.parallel.model import ParallelModel
from hpcddp.storage.base_model import BaseModel
from hpcddp.storage.weights import open_weights
from hpcddp.training.saved_run import SavedRun


def is_llm(workload: Any) -> bool:
    """Other workloads should not pay for its imports."""
    llm = sys.modules.get("hpcddp.workloads.llm")
    return llm is not None and isinstance(workload, llm.Llm)


def compares_with_start(workload: Any) -> bool:
    """Whether its objective needs what the starting model makes of each record."""
    return is_llm(workload) and workload.hpcddp_starting_log_probs is not None


def base_model_of(model: ParallelModel, workload: Any) -> BaseModel | None:
    """What the run's files are to record of it. Every rank must call it."""
    if not is_llm(workload):
        return None
    from hpcddp.workloads.llm.origin import describe_base_model

    return model.channel.on_root(lambda: describe_base_model(workload, model.module))


def announce_source(job: Job, workload: Any, source: Path, exact: bool) -> None:
    """Tell the workload which saved weights it will get, before it builds its model. Every rank must call it."""
    if not is_llm(workload):
        return
    from hpcddp.workloads.llm.sources import describe_source

    def describe() -> dict[str, Any]:
        with open_weights(source) as saved:
            return describe_source(workload, saved, SavedRun.of(source).fields, exact)

    workload.hpcddp_source.update(job.channel.on_root(describe), path=source)
