"""Every rank's digests on rank 0. Ranks with the same digests send them once between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from hpcddp.launch.channel import Channel
from hpcddp.storage.hdf5 import Table


@dataclass
class Row:
    """One rank's digests of the tensors that it shares with one set of peers."""

    peers: Sequence[int]
    tensors: list[str]
    values: np.ndarray
    finite: np.ndarray
    compared: np.ndarray
    sizes: np.ndarray

    def label(self) -> "Label":
        """Enough to tell whether another rank has the same row."""
        layout = xxhash.xxh3_128_digest("\0".join(self.tensors).encode())
        return self.peers, layout, xxhash.xxh3_128_digest(layout + self.values.tobytes() + self.compared.tobytes())


Label = tuple[Sequence[int], bytes, bytes]  # peers, a digest of the names, a digest of everything
Request = tuple[int, int, bool]  # rank, which of its rows, whether the names are wanted too


@dataclass
class DigestTables:
    tables: list[Table]
    sizes: list[np.ndarray]  # bytes of each table's tensors


def requests_for(labels: list[list[Label]]) -> list[Request]:
    """The rows that rank 0 must fetch: one of each content, and each list of names once."""
    rows, layouts, requests = set(), set(), []
    for rank, own in enumerate(labels):
        for index, (peers, layout, content) in enumerate(own):
            if (peers, content) not in rows:
                requests.append((rank, index, layout not in layouts))
                rows.add((peers, content))
                layouts.add(layout)
    return requests


def assemble(labels: list[list[Label]], requests: list[Request], fetch: Callable[[Request], Row]) -> DigestTables:
    """A table for each set of peers, from the rows that were fetched."""
    names: dict[bytes, list[str]] = {}
    cohorts: dict[Sequence[int], dict[bytes, tuple[bytes, Row]]] = {}
    for request in requests:
        peers, layout, content = labels[request[0]][request[1]]
        row = fetch(request)
        names.setdefault(layout, row.tensors)
        cohorts.setdefault(peers, {})[content] = layout, row
    content_of = [{peers: content for peers, _, content in own} for own in labels]
    digest_tables = DigestTables([], [])
    for peers, variants in cohorts.items():
        layouts = list(dict.fromkeys(layout for layout, _ in variants.values()))
        tensors = names[layouts[0]]
        columns: dict[bytes, slice | list[int]] = {layouts[0]: slice(len(tensors))}
        if len(layouts) > 1:  # some rank lacks a tensor, such as a gradient
            tensors = list(dict.fromkeys(name for layout in layouts for name in names[layout]))
            at = {name: column for column, name in enumerate(tensors)}
            columns = {layout: [at[name] for name in names[layout]] for layout in layouts}
        number = {content: index for index, content in enumerate(variants)}
        # A peer that holds none of these tensors gets a last row, of zeros.
        variant = np.array([number.get(content_of[rank].get(peers, b""), len(number)) for rank in peers])
        shape = (int(variant.max()) + 1, len(tensors))
        table = Table(
            np.array(peers),
            tensors,
            np.zeros((*shape, 2), np.uint64),
            variant,
            np.ones(shape, bool),
            np.ones(shape[1], bool),
        )
        sizes = np.zeros(shape[1], np.int64)
        for index, content in enumerate(list(variants)):
            layout, row = variants.pop(content)
            where = columns[layout]
            table.values[index, where], table.finite[index, where], sizes[where] = row.values, row.finite, row.sizes
            table.compared[where] &= row.compared
        digest_tables.tables.append(table)
        digest_tables.sizes.append(sizes)
    return digest_tables


def gather_tables(channel: Channel, rows: list[Row]) -> DigestTables:
    """Every rank must call it. The tables are empty on all but rank 0."""
    labels = channel.gather([row.label() for row in rows])
    requests = channel.broadcast(requests_for(labels))
    if channel.rank == 0:
        return assemble(
            labels, requests, lambda request: channel.receive(request[0]) if request[0] else rows[request[1]]
        )
    for rank, index, with_names in requests:
        if rank == channel.rank:
            channel.send(rows[index] if with_names else replace(rows[index], tensors=[]), 0)
    return DigestTables([], [])
