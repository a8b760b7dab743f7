"""The ranks of one snapshot against their true peers: by the stored data, and by the digests for what was left out."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from hpcddp.checks.replicas.vote import Disagreement, vote
from hpcddp.compare.reader import KINDS, Snapshot, dtype_of, explaining_damage, measure, reading, scan, tensor_at
from hpcddp.compare.result import FAILING, PASSING, Comparison, Entry
from hpcddp.errors import UsageError, counted, name_ranks, name_some
from hpcddp.storage.hdf5 import Table, escape, read_tables

# HDF5 addresses are never zero, since the superblock comes first.
NOT_STORED = 0


def compare_ranks(path: Path, rtol: float = 0.0, atol: float = 0.0) -> Comparison:
    """Compare each rank of one snapshot with its peers."""
    with reading(path) as snapshot, explaining_damage(path):
        result = Comparison([str(path)], [snapshot.step])
        tables, store, hosts = read_tables(snapshot.file), Store(snapshot.file), snapshot.hosts()
        entries = [entry for table in tables for entry in Peers(snapshot, store, table).judge(rtol, atol)]
        result.tensors = _merge(entries)
        # The logical copy is the one that users load, so a NaN in it fails even where no rank holds it.
        spoiled = {entry.name for entry in result.tensors if entry.status == "non_finite"}
        for name, place in snapshot.logical().items():
            if name in spoiled or name in snapshot.references:
                continue
            bad = store.scan(store.find("/", place), name)[1]
            if bad:
                result.tensors = [e for e in result.tensors if e.name != name or e.status in FAILING]
                result.tensors.append(Entry(name, "non_finite", f"{counted(bad, 'value')} in /{place}"))
        for entry in result.tensors:
            entry.hosts = _hosts_of(entry.ranks, hosts)
        if tables and (missing := _missing_ranks(snapshot, tables)):
            where = f" on {name_some(_hosts_of(missing, hosts))}" if hosts else ""
            result.problems.append(f"the file lacks {name_ranks(missing)}{where}, of {snapshot.world_size} ranks")
        if snapshot.left_out:
            result.notes.append(f"Digests stood in for what --snapshot-limit left out: {snapshot.left_out}")
        # Settings and step counts that agree say nothing of a model whose weights have no peers.
        weights = any(entry.name.startswith("weights/") and entry.status in PASSING for entry in result.tensors)
        if not (weights or result.failed):
            raise UsageError(
                f"nothing could be compared in {path}: {_why_empty(snapshot, tables)}. "
                "Give a second run to compare it with: hpcddp compare A B."
            )
        return result


def _why_empty(snapshot: Snapshot, tables: list[Table]) -> str:
    if snapshot.is_model:
        return "it is a model.h5, which holds one copy of the model and no ranks"
    if snapshot.world_size == 1:
        return "the run had one rank, which has no peer"
    if not tables:
        return "it has no /digests, which say what ranks are peers"
    return f"nothing is replicated between its {snapshot.world_size} ranks, so no tensor has a peer"


def _missing_ranks(snapshot: Snapshot, tables: list[Table]) -> list[int]:
    present = {rank for table in tables for rank in table.ranks.tolist()}
    if not snapshot.left_out:
        stored = set(snapshot.file.get("ranks", ()))
        present = {rank for rank in present if str(rank) in stored}
    return sorted(set(range(snapshot.world_size)) - present)


def _hosts_of(ranks: list[int], hosts: list[str]) -> list[str]:
    return list(dict.fromkeys(hosts[rank] for rank in ranks if rank < len(hosts)))


def _merge(entries: list[Entry]) -> list[Entry]:
    """A tensor is in one table per shard. Keep all its failures, or else the one entry that says most."""
    failed = [entry for entry in entries if entry.status in FAILING]
    names = {entry.name for entry in failed}
    best: dict[str, Entry] = {}
    for entry in entries:
        if entry.name not in names:
            rivals = best.get(entry.name, entry), entry
            best[entry.name] = max(rivals, key=lambda e: (e.status in PASSING, e.status == "close", e.difference or 0))
    return [*failed, *best.values()]


class Store:
    """A file's objects by address, so that what hard links share is read once."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self._paths: dict[int, str] = {}
        self._links: dict[str, dict[str, int]] = {}
        self._scans: dict[tuple[int, bool], tuple[tuple[int, int], int]] = {}

    def find(self, root: str, place: str) -> int:
        """The address of `folder/link` under `root`."""
        folder, _, link = place.partition("/")
        path = f"{root.rstrip('/')}/{folder}"
        if path not in self._links:
            self._links[path] = self._list(path) if path in self.file else {}
        return self._links[path].get(link, NOT_STORED)

    def _list(self, path: str) -> dict[str, int]:
        group = self.file[path]
        addresses = {}
        for link in group:
            info = group.id.links.get_info(link.encode())
            address = info.u if info.type == h5py.h5l.TYPE_HARD else h5py.h5o.get_info(group[link].id).addr
            addresses[link] = address
            self._paths.setdefault(address, f"{path}/{link}")
        return addresses

    def path(self, address: int) -> str:
        return self._paths[address]

    def tensor(self, address: int) -> h5py.Dataset:
        return tensor_at(self.file, self._paths[address])

    def scan(self, address: int, name: str) -> tuple[tuple[int, int], int]:
        key = address, name.startswith("buffers/")
        if key not in self._scans:
            self._scans[key] = scan(self.tensor(address), name)
        return self._scans[key]


class Peers:
    """One table's ranks. Those with the same digests and the same stored group share a row."""

    def __init__(self, snapshot: Snapshot, store: Store, table: Table) -> None:
        self.snapshot, self.store, self.table = snapshot, store, table
        groups = np.array([store.find("/", f"ranks/{rank}") for rank in table.ranks.tolist()], np.int64)
        # A rank that should be in the file and is not is reported once, rather than under every tensor.
        kept = (groups != NOT_STORED) | bool(snapshot.left_out)
        rows, row_of = np.unique(np.stack([table.variant, groups], 1)[kept], axis=0, return_inverse=True)
        self.ranks, self.row_of, self.variants = table.ranks[kept], row_of.reshape(-1), rows[:, 0]
        self.places = [f"{kind}/{escape(name)}" for kind, _, name in (t.partition("/") for t in table.tensors)]
        self.addresses = np.full((len(rows), len(self.places)), NOT_STORED, np.int64)
        for row, group in enumerate(rows[:, 1].tolist()):
            if group != NOT_STORED:
                self.addresses[row] = [store.find(store.path(group), place) for place in self.places]

    def judge(self, rtol: float, atol: float) -> list[Entry]:
        if not len(self.ranks):
            return []
        table = self.table
        seen = replace(
            table,
            ranks=self.ranks,
            variant=self.row_of,
            values=table.values[self.variants],
            finite=table.finite[self.variants],
        )
        held = np.asarray(seen.values.any(axis=2))
        for column in range(len(table.tensors)):
            self._fold_in_data(seen, column, held[:, column])
        splits = {name: split for split in vote([seen]) for name in split.tensors}

        entries = []
        for column, name in enumerate(table.tensors):
            stored = self.addresses[:, column] != NOT_STORED
            # Optimizer state is stored only where it is suspect.
            expected = name.partition("/")[0] in KINDS and table.compared[column] and not self.snapshot.left_out
            expected = expected and name not in self.snapshot.references
            if not (held[:, column] | stored).any():
                continue
            if not seen.finite[:, column].all():
                ranks = self._ranks_in(~seen.finite[:, column])
                entry = Entry(name, "non_finite", "NaN" if name.startswith("buffers/") else "NaN or inf", ranks=ranks)
            elif expected and (lost := held[:, column] & ~stored).any():
                entry = Entry(name, "missing", "has a digest, but no data", ranks=self._ranks_in(lost))
            elif not table.compared[column]:
                entry = Entry(name, "local", "each rank rightly has its own")
            elif len(self.ranks) == 1:
                entry = Entry(name, "skipped", "no peer holds it")
            elif name in splits:
                entry = self._judge_split(column, splits[name], held[:, column] | stored, rtol, atol)
            else:
                entry = self._judge_agreed(column, rtol, atol)
            entries.append(entry)
        return entries

    def _ranks_in(self, rows: np.ndarray) -> list[int]:
        return sorted(self.ranks[rows[self.row_of]].tolist())

    def _fold_in_data(self, seen: Table, column: int, held: np.ndarray) -> None:
        """Mix what is stored into the recorded digests, so that a difference in either splits the vote."""
        name, addresses = seen.tensors[column], self.addresses[:, column].tolist()
        recorded = [tuple(digest) for digest in seen.values[:, column].tolist()]
        seen.finite[~held, column] = True
        contents: dict[int, tuple[int, int]] = {}
        for row, address in enumerate(addresses):
            if address != NOT_STORED:
                contents[row], bad = self.store.scan(address, name)
                # The recorded flag cannot tell a mask's infinities from NaN, and the data can.
                seen.finite[row, column] = not bad and (name.startswith("buffers/") or seen.finite[row, column])
        # A rank whose copy was left out is taken to hold what most ranks with its digest hold.
        pairs = Counter((recorded[row], content) for row, content in contents.items())
        usual = dict(pair for pair, _ in reversed(pairs.most_common()))
        mixed = [contents.get(row) or usual.get(digest, (0, 0)) for row, digest in enumerate(recorded)]
        seen.values[:, column] ^= np.array(mixed, np.uint64)

    def _judge_agreed(self, column: int, rtol: float, atol: float) -> Entry:
        name, address = self.table.tensors[column], int(self.addresses[:, column].max())
        if address == NOT_STORED:
            return Entry(name, "equal", "by digest", 0.0)
        logical = self.store.find("/", self.places[column])
        whole = logical not in (NOT_STORED, address) and "offset" not in self.store.tensor(address).attrs
        if whole and self.store.scan(logical, name) != self.store.scan(address, name):
            entry = self._between(name, address, logical, rtol, atol)
            return replace(entry, detail=f"/{self.places[column]} is not what the ranks hold: {entry.detail}")
        return Entry(name, "equal", difference=0.0)

    def _judge_split(self, column: int, split: Disagreement, present: np.ndarray, rtol: float, atol: float) -> Entry:
        name = self.table.tensors[column]
        copies = np.full(len(split.sizes), NOT_STORED, np.int64)
        np.maximum.at(copies, split.labels, self.addresses[:, column])
        if not present.all():
            absent = name_ranks(self._ranks_in(~present))
            return Entry(name, "different", f"absent on {absent}", ranks=sorted(split.culprits.tolist()))
        camps = [self._between(name, int(copies[0]), int(copy), rtol, atol) for copy in copies[1:]]
        worst = max(camps, key=lambda camp: (camp.status == "different", camp.difference or 0))
        if worst.status == "close":
            return worst
        # Camps within the tolerance of the largest one join it, which may also settle a tie.
        apart = np.array([False, *(camp.status == "different" for camp in camps)])
        split = replace(split, labels=np.where(apart[split.labels], split.labels, 0))
        detail = f"{worst.detail}; no majority" if split.tie else worst.detail
        return replace(worst, detail=detail, ranks=sorted(split.culprits.tolist()))

    def _between(self, name: str, first: int, second: int, rtol: float, atol: float) -> Entry:
        """Two copies that are known not to be the same."""
        if NOT_STORED in (first, second):
            return Entry(name, "different", "by digest")
        a, b = self.store.tensor(first), self.store.tensor(second)
        forms = [f"{dtype_of(data)}{list(data.shape)}" for data in (a, b)]
        if forms[0] != forms[1]:
            return Entry(name, "different", f"{forms[1]} against {forms[0]}")
        if self.store.scan(first, name) == self.store.scan(second, name):
            return Entry(name, "different", "the digests differ, though the stored copies do not")
        gap = measure(a, b)
        tolerance = atol + rtol * gap.scale
        status = "close" if (rtol or atol) and gap.largest <= tolerance else "different"
        detail = f"{gap.unequal:,} of {a.size:,} values not identical" if gap.unequal else "only in the sign of zero"
        return Entry(name, status, detail, gap.largest, tolerance)
