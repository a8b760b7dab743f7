"""Snapshots and run folders built by hand from docs/formats.md, so that the readers are tested without the writers."""

import hashlib
import json

import h5py
import numpy as np

from hpcddp.storage.hdf5 import Table, escape, write_tables

RUN = {"seed": 1, "global_batch_size": 16, "data_ranks": 2, "microbatches": 1, "precision": "fp32"}


def model(**changes):
    """One rank's tensors by `kind/name`. A keyword such as `weights__w` replaces one, and None removes it."""
    random = np.random.default_rng(0)
    tensors = {
        "weights/w": random.uniform(-0.3, 0.3, (5, 7)).astype(np.float32),
        "weights/b": random.uniform(-0.3, 0.3, 5).astype(np.float32),
        "grads/w": random.normal(0, 0.1, (5, 7)).astype(np.float32),
        "grads/b": random.normal(0, 0.1, 5).astype(np.float32),
        "buffers/count": np.array(3),
    }
    tensors |= {name.replace("__", "/"): value for name, value in changes.items()}
    return {name: value for name, value in tensors.items() if value is not None}


def table(held, ranks, local=()):
    """The digests of `held[rank]` for one set of peers."""
    names = list(dict.fromkeys(name for rank in ranks for name in held[rank]))
    rows, variant = {}, []
    for rank in ranks:
        arrays = [held[rank].get(name) for name in names]
        digests = b"".join(bytes(16) if a is None else hashlib.md5(a.tobytes()).digest() for a in arrays)
        finite = tuple(a is None or bool(np.isfinite(a).all()) for a in arrays)
        variant.append(rows.setdefault((digests, finite), len(rows)))
    values = np.array([np.frombuffer(digests, np.uint64).reshape(-1, 2) for digests, _ in rows])
    compared = np.array([name not in local for name in names])
    return Table(np.array(ranks), names, values, np.array(variant), np.array([f for _, f in rows]), compared)


def write_model(path, tensors, step=20, world_size=2, **run):
    with _create(path, step, world_size, "", run) as file:
        for name, array in tensors.items():
            if not name.startswith("grads/"):
                _store(file, name, array, {})
    return path


def write_snapshot(path, held, *, peers=None, local=(), keep=None, step=20, per_host=2, **run):
    """`held` has each rank's tensors, and `keep` the (ranks, names) that survive --snapshot-limit."""
    with _create(path, step, len(held), "" if keep is None else "healthy tensors", run) as file:
        file["hosts"] = [f"node{rank // per_host}" for rank in range(len(held))]
        write_tables(file, [table(held, ranks, local) for ranks in peers or [range(len(held))]])
        ranks, names = keep or (range(len(held)), [name for name in held[0] if not name.startswith("optimizer/")])
        datasets, groups = {}, {}
        for rank in ranks:
            if id(held[rank]) in groups:
                file[f"ranks/{rank}"] = groups[id(held[rank])]
                continue
            group = groups[id(held[rank])] = file.create_group(f"ranks/{rank}")
            for name in names:
                if name in held[rank]:
                    _store(group, name, held[rank][name], datasets)
        for name in names:
            if not name.startswith("optimizer/"):
                _store(file, name, held[0][name], datasets)
    return path


def write_run(folder, *, metrics=(), **files):
    """A run's folder. Each keyword is a JSON file, such as `result={...}`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps({"format": 1, **content}))
    if metrics:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    return folder


def _create(path, step, world_size, left_out, run):
    path.parent.mkdir(parents=True, exist_ok=True)
    file = h5py.File(path, "w")
    file.attrs.update(format_version=1, step=step, world_size=world_size, strategy="ddp", backend="cpu")
    file.attrs.update(left_out=left_out, run=json.dumps(RUN | run))
    return file


def _store(group, name, array, datasets):
    kind, _, plain = name.partition("/")
    place, key = f"{kind}/{escape(plain)}", (name, array.shape, array.tobytes())
    if key in datasets:
        group[place] = datasets[key]
    else:
        datasets[key] = group.create_dataset(place, data=array)
        datasets[key].attrs["dtype"] = "bfloat16" if array.dtype == np.uint16 else array.dtype.name
