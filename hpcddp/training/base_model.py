"""The model that a run starts from, where its workload is the llm one or a subclass of it."""

import sys
from typing import Any

from hpcddp.launch.job import Job
from hpcddp.storage.base_model import BaseModel


def is_llm(workload: Any) -> bool:
    """Other workloads should not pay for its imports."""
    llm = sys.modules.get("hpcddp.workloads.llm")
    return llm is not None and isinstance(workload, llm.Llm)


def base_model_of(job: Job, workload: Any) -> BaseModel | None:
    """What the run's files are to record of it. Every rank must call it."""
    if not is_llm(workload):
        return None
    from hpcddp.workloads.llm.origin import describe_base_model

    return job.channel.on_root(lambda: describe_base_model(workload))
