"""One run against another: the logical weights, gradients and buffers of two files, within a tolerance."""

from pathlib import Path

import h5py

from hpcddp.checks.replicas.vote import vote
from hpcddp.compare.reader import Gap, Snapshot, dtype_of, explaining_damage, measure, reading, scan
from hpcddp.compare.result import FAILING, Comparison, Entry
from hpcddp.errors import UsageError, counted
from hpcddp.storage.base_model import Reference
from hpcddp.storage.hdf5 import read_tables

# (rtol, atol). Rounding in a sum follows the size of its terms, not of its result, so rtol is a share of the tensor's
# largest value rather than of each value. In bf16, rounding switches whole ReLUs on or off, which moves the gradients
# of a small batch by tenths.
TOLERANCES = {
    "fp32": {"weights": (2e-6, 1e-6), "grads": (1e-4, 1e-7), "buffers": (1e-5, 1e-6)},
    "bf16": {"weights": (2e-3, 1e-3), "grads": (3e-1, 1e-5), "buffers": (2e-2, 1e-3)},
}

# A tensor whose true gradient is zero holds only rounding noise, whose size follows the model's other gradients.
GRADIENT_NOISE = {"fp32": 1e-5, "bf16": 2e-2}

# Two steps between neighbouring values, for tensors stored more coarsely than the tolerances above assume.
STORAGE_RTOL = {"bfloat16": 2**-6, "float16": 2**-9}


def compare_runs(first: Path, second: Path, rtol: float | None = None, atol: float | None = None) -> Comparison:
    """Compare the logical tensors of two files."""
    with reading(first) as a, reading(second) as b, explaining_damage(first, second):
        result = Comparison([str(first), str(second)], [a.step, b.step])
        if a.step != b.step:
            result.problems.append(f"the steps differ: A is from step {a.step} and B from step {b.step}")
        result.tensors = _compare_tensors(a, b, rtol, atol)
        if result.empty:
            trimmed = [side.path for side in (a, b) if side.left_out]
            why = "they hold no weights, gradients or buffers; give the snapshots or model.h5 of two runs"
            if trimmed:
                why = f"--snapshot-limit kept the tensors out of {trimmed[0]}; compare the two runs' model.h5"
            raise UsageError(f"nothing could be compared between {first} and {second}: {why}.")
        result.notes = [*_notes_on_files(a, b), *_notes_on_runs(a, b), *_notes_on_pattern(result.tensors)]
        return result


def _compare_tensors(a: Snapshot, b: Snapshot, rtol: float | None, atol: float | None) -> list[Entry]:
    in_a, in_b = a.logical(), b.logical()
    entries: list[Entry] = []
    measured: list[tuple[Entry, Gap, set[str]]] = []
    for name, path in (in_a | in_b).items():
        if _same_base_weight(a.references.get(name), b.references.get(name)):
            entries.append(Entry(name, "equal", "the base model's, by digest", 0.0))
            continue
        held = {side: one.tensor(name, path) for side, one, names in (("A", a, in_a), ("B", b, in_b)) if name in names}
        bad = [f"{counted(count, 'value')} in {side}" for side, data in held.items() if (count := scan(data, name)[1])]
        if bad:
            entry = Entry(name, "non_finite", " and ".join(bad))
        elif len(held) == 1:
            entry = _one_sided(name, held["A"], "B", b) if "A" in held else _one_sided(name, held["B"], "A", a)
        elif held["A"].shape != held["B"].shape:
            entry = Entry(name, "different", f"shape {list(held['A'].shape)} in A, {list(held['B'].shape)} in B")
        else:
            gap = measure(held["A"], held["B"])
            types = [dtype_of(data) for data in held.values()]
            details = [f"{gap.unequal:,} of {held['A'].size:,} values not identical"] if gap.unequal else []
            details += [f"{types[0]} in A, {types[1]} in B"] if types[0] != types[1] else []
            entry = Entry(name, "equal", "; ".join(details), gap.largest)
            measured.append((entry, gap, set(types)))
        entries.append(entry)

    # A model that its own code cast to 16 bits rounds like a bf16 run, whatever the file's `precision` says.
    cast = any(types & STORAGE_RTOL.keys() for entry, _, types in measured if entry.name.startswith("weights/"))
    precision = "bf16" if cast or {"bf16", "fp8"} & {a.run.get("precision"), b.run.get("precision")} else "fp32"
    largest_gradient = max((gap.scale for entry, gap, _ in measured if entry.name.startswith("grads/")), default=0.0)
    for entry, gap, dtypes in measured:
        relative, absolute = _defaults(entry.name.partition("/")[0], dtypes, precision, largest_gradient)
        entry.tolerance = (absolute if atol is None else atol) + (relative if rtol is None else rtol) * gap.scale
        if gap.unequal:
            entry.status = "close" if gap.largest <= entry.tolerance else "different"
    return entries


def _same_base_weight(first: Reference | None, second: Reference | None) -> bool:
    if first is None or second is None:
        return False
    return (first.xxh3_128, first.shape, first.dtype) == (second.xxh3_128, second.shape, second.dtype)


def _defaults(kind: str, dtypes: set[str], precision: str, largest_gradient: float) -> tuple[float, float]:
    if not any("float" in dtype or "complex" in dtype for dtype in dtypes):
        return 0.0, 0.0
    rtol, atol = TOLERANCES[precision][kind]
    if kind == "grads":
        atol = max(atol, GRADIENT_NOISE[precision] * largest_gradient)
    return max(rtol, *(STORAGE_RTOL.get(dtype, 0.0) for dtype in dtypes)), atol


def _one_sided(name: str, data: h5py.Dataset, side: str, lacking: Snapshot) -> Entry:
    if lacking.is_model and (name.startswith("grads/") or not data.attrs.get("persistent", 1)):
        return Entry(name, "skipped", f"{side} is a model.h5")
    if lacking.left_out:
        return Entry(name, "skipped", f"left out of {side}")
    return Entry(name, "missing", f"not in {side}")


def _notes_on_files(a: Snapshot, b: Snapshot) -> list[str]:
    notes = []
    if a.path.samefile(b.path):
        notes.append("A and B are the same file.")
    for side, one, other in (("A", a, b), ("B", b, a)):
        if one.is_model and not other.is_model:
            notes.append(f"{side} is a model.h5, which has no gradients: only weights and buffers were compared.")
        if one.left_out:
            notes.append(f"--snapshot-limit left tensors out of {side}, and they were not compared: {one.left_out}")
        if vote(read_tables(one.file)):
            notes.append(
                f"The ranks of {side} disagree among themselves, and only the majority's copy was compared; "
                f"see `hpcddp compare {one.path}`."
            )
    return notes


def _notes_on_runs(a: Snapshot, b: Snapshot) -> list[str]:
    if not (a.run and b.run):
        return []
    notes = [
        f"The {label} differs ({a.run.get(key)} in A, {b.run.get(key)} in B), so the runs {effect}."
        for key, label, effect in (
            ("seed", "seed", "drew different initial weights and samples"),
            ("global_batch_size", "global batch size", "saw different batches; give both one --global-batch-size"),
            ("precision", "precision", "round differently"),
        )
        if a.run.get(key) != b.run.get(key)
    ]
    splits = [f"{run.get('data_ranks')} x {run.get('microbatches')}" for run in (a.run, b.run)]
    if (a.run.get("batch_sensitive") or b.run.get("batch_sensitive")) and splits[0] != splits[1]:
        notes.append(
            "The model has batch statistics or random layers, and the batch was split differently "
            f"(data ranks x microbatches: {splits[0]} in A, {splits[1]} in B), so the runs are expected to differ."
        )
    return notes


def _notes_on_pattern(entries: list[Entry]) -> list[str]:
    failed = [entry for entry in entries if entry.status in FAILING]
    gradients = [entry for entry in entries if entry.name.startswith("grads/") and entry.status != "skipped"]
    slight = all(entry.name.startswith("weights/") and 0 < (entry.difference or 0) < 1e-3 for entry in failed)
    if failed and slight and gradients:
        return [
            "The gradients agree, and the weights differ by less than 1e-3. If the optimizer is Adam, which turns the "
            "rounding noise of a zero gradient into a real step, that can be rounding alone; --atol 1e-3 allows it."
        ]
    return []
