"""Rank 0's work after a mismatch, on simulated digests: the digest tables, the vote and the snapshot's plan."""

import json
import sys
import time
from pathlib import Path

import numpy as np

from hpcddp.checks.replicas.tables import Row, assemble, requests_for
from hpcddp.checks.replicas.vote import vote
from hpcddp.checks.snapshot.selection import select


def simulate(ranks, tensors, bad):
    """Each `bad` rank differs in one tensor. With None, every rank differs in every tensor, which is the worst case."""
    peers, names = range(ranks), [f"weights/layer{index}" for index in range(tensors)]
    healthy = np.random.default_rng(0).integers(1, 1 << 63, (tensors, 2), np.uint64)
    flags, sizes = np.ones(tensors, bool), np.full(tensors, 4 << 20)

    def row(rank):
        values = healthy * np.uint64(2 * rank + 1) if bad is None else healthy.copy()
        if bad is not None and rank in bad:
            values[rank % tensors] += np.uint64(1)
        return Row(peers, names, values, flags, flags, sizes)

    labels = [[row(rank).label()] for rank in peers]  # each rank's own work, counted here all the same
    digest_tables = assemble(labels, requests_for(labels), lambda request: row(request[0]))
    disagreements = vote(digest_tables.tables)
    culprits = [rank for each in disagreements for rank in each.culprits.tolist()]
    return disagreements, select(digest_tables, disagreements, set(), culprits, 8 << 30)


def peak_bytes():
    """getrusage would count the parent's peak too."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    idle, began = peak_bytes(), time.perf_counter()
    simulate(int(sys.argv[1]), int(sys.argv[2]), None if sys.argv[3] == "all" else [7])
    peak = peak_bytes()
    print(json.dumps({"seconds": time.perf_counter() - began, "bytes": peak - idle}))
