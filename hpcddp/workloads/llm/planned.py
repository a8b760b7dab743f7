"""`llm` as `plan` sees it: from the base model's config.json alone, with rows that are as full as they can be."""

from dataclasses import replace

from torch.utils.data import default_collate

from hpcddp.data.batches import Batch
from hpcddp.workloads.llm.workload import Llm


def without_files(llm: Llm) -> Llm:
    """A copy that reads neither weights nor records."""
    planned = replace(llm, from_scratch=True)
    vars(planned).update(sources={}, _eval_sources={})
    if planned.gives_scores:
        planned.data = None  # which would say how many classes there are, and a few more change no plan
    return planned


def full_batch(llm: Llm, rows: int) -> Batch:
    """A batch that takes as much memory as any of so many rows."""
    inputs, target = default_collate([llm.full_sample()] * rows)
    inputs["input_ids"][:, llm.longest_sequence :] = 1  # or a pair's sides would share all their tokens
    return inputs, target
