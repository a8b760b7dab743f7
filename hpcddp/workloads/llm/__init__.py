"""Training a Hugging Face causal language model. The extra `llm` is imported only where it is used."""

from hpcddp.workloads.llm.workload import Llm

__all__ = ["Llm"]
