import json
import os
import pickle
import runpy
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from hpcddp.data import array_files
from hpcddp.data.holdout import Split
from hpcddp.errors import UsageError
from hpcddp.workloads.arrays import Arrays

X = np.arange(60 * 6).reshape(60, 6) % 101
Y = np.arange(60) % 3
NAMES = np.array(["ant", "bee", "émeu"])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def large(monkeypatch):
    """Sends small files down the paths that large ones take."""
    monkeypatch.setattr(array_files, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(array_files, "INFLATED_BYTES_PER_ROW", 0)
    monkeypatch.setattr(array_files, "BLOCK_BYTES", 16)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("large")


def hdf5(storage=None, **arrays):
    with h5py.File("data.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(storage or {}))
    return "data.h5"


def npz(save=np.savez, **arrays):
    save("data.npz", **arrays)
    return "data.npz"


def everything(dataset):
    return default_collate(list(dataset))


def classes(workload):
    return json.loads(bytes(workload.model().state_dict()["output.classes"].tolist()))


def changed(array, where, value):
    array = array.astype(np.result_type(array, np.asarray(value)))
    array[where] = value
    return array


FORMS = {
    "integer": lambda: hdf5(x=X.astype("u1"), y=Y),
    "big-endian": lambda: hdf5(x=X.astype(">f8"), y=Y.astype(">i2")),
    "half": lambda: hdf5(x=X.astype("f2"), y=Y.astype("f2")),
    "images": lambda: hdf5(x=X.reshape(60, 2, 3), y=Y),
    "gzip": lambda: hdf5({"compression": "gzip", "shuffle": True}, x=X.astype(">i4"), y=Y),
    "lzf": lambda: hdf5({"compression": "lzf"}, x=X, y=Y),
    "chunked": lambda: hdf5({"chunks": (7, 1)}, x=X, y=Y[:, None]),
    "nested": lambda: hdf5(**{"run/1/X": X, "run/labels/y": Y, "run/max": X}),
    "npz": lambda: npz(x=X.astype(">f4"), y=Y),
    "npz-fortran": lambda: npz(x=np.asfortranarray(X.reshape(60, 2, 3)), y=Y),
    "npz-compressed": lambda: npz(np.savez_compressed, X=X, y=Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_file_gives_the_same_samples(form, any_size):
    workload = Arrays(FORMS[form](), holdout=0)
    workload.prepare()
    inputs, targets = everything(workload.dataset())
    assert (inputs.dtype, targets.dtype) == (torch.float32, torch.int64)
    assert (inputs.tolist(), targets.tolist()) == (X.tolist(), Y.tolist())
    assert workload.eval_dataset() is None


# The labels first appear in descending order, which is not the order of the classes.
LABELS = {
    "from-one": (lambda y: hdf5(x=X, y=y + 1.0), [1, 2, 3]),
    "column": (lambda y: hdf5(x=X, y=y[:, None]), [0, 1, 2]),
    "one-hot": (lambda y: hdf5(x=X, y=np.eye(3)[y]), [0, 1, 2]),
    "one-hot-bool": (lambda y: npz(x=X, y=np.eye(3, dtype=bool)[y]), [0, 1, 2]),
    "unicode": (lambda y: npz(x=X, y=NAMES[y]), NAMES.tolist()),
    "variable": (lambda y: hdf5({"compression": "gzip"}, x=X, y=NAMES[y].astype(h5py.string_dtype())), NAMES.tolist()),
    "padded": (lambda y: hdf5({"compression": "gzip"}, x=X, y=np.char.ljust(np.char.encode(NAMES[y]), 8)), [*NAMES]),
}


@pytest.mark.parametrize("form", LABELS)
def test_every_form_of_label_is_recoverable_from_the_weights(form, any_size):
    save, expected = LABELS[form]
    order = (2 - 2 * Y) % 3
    workload = Arrays(save(order), holdout=0)
    assert classes(workload) == expected
    assert everything(workload.dataset())[1].tolist() == order.tolist()


def test_two_values_are_two_classes():
    assert classes(Arrays(hdf5(x=X, y=np.where(Y, 1, -1)))) == [-1, 1]
    assert classes(Arrays(hdf5(x=X, y=Y > 0))) == [False, True]


def test_options_settle_what_is_ambiguous():
    path = hdf5(**{"train/x": X, "test/x": X[:9], "price": 10 * Y})
    assert classes(Arrays(path, inputs="train/x", targets="price", task="classification")) == [0, 10, 20]
    regression = Arrays(path, inputs="/train/x", targets="price", task="regression", holdout=0)
    assert everything(regression.dataset())[1].tolist() == (10 * Y[:, None]).tolist()


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"features": X, "y": Y}, {}, "no array 'x'; it holds features, y.*--inputs"),
        ({"a/x": X, "b/x": X, "y": Y}, {}, "ambiguous.*a/x, b/x.*--inputs a/x"),
        ({"x": X, "y": Y[:50]}, {}, r"\(60, 6\).*\(50,\).*cut short"),
        ({"x": X.T, "y": Y}, {}, "transpose"),
        ({"x": X[:0], "y": Y[:0]}, {}, r"shape \(0, 6\)"),
        ({"x": X[:1], "y": [0.5]}, {}, "1 row, too few"),
        ({"x": 3, "y": Y}, {}, r"shape \(\)"),
        ({"x": X * 1j, "y": Y}, {}, "complex128"),
        ({"x": X, "y": np.zeros(60, "i4,f4")}, {}, "save the targets as real numbers"),
        ({"x": changed(X, (41, 2), np.nan), "y": Y}, {}, "'x'.*nan at row 41, column 2"),
        ({"x": changed(X, (41, 2), 1e300), "y": Y}, {}, "row 41.*too large for float32"),
        ({"x": X, "y": changed(Y, 17, np.inf)}, {}, "'y'.*inf at row 17"),
        ({"x": X, "y": changed(Y, 17, np.nan)}, {"task": "classification"}, "'y'.*nan at row 17"),
        ({"x": X, "y": changed(Y / 7, 17, np.nan)}, {"task": "regression"}, "'y'.*nan at row 17"),
        ({"x": X, "y": 10 * Y}, {}, "ambiguous.*0, 10, 20.*--task"),
        ({"x": X, "y": np.arange(60)}, {}, "ambiguous.*60 whole numbers"),
        ({"x": X, "y": (np.arange(60) / 7).astype("S8")}, {}, "ambiguous.*saved as text"),
        ({"x": X, "y": Y * 0}, {}, "every row.* is 0"),
        ({"x": X, "y": changed(np.eye(3)[Y], 23, 1)}, {}, "not one-hot: row 23"),
        ({"x": X, "y": changed(Y.astype("S1"), 31, b" ")}, {}, "empty label at row 31"),
        ({"x": X, "y": Y.astype("S1")}, {"task": "regression"}, "holds strings"),
        ({"x": X, "y": X.astype("S3")}, {}, "6 strings in a row"),
    ],
)
def test_bad_content_is_refused_with_its_cause(arrays, options, message, any_size):
    workload = Arrays(hdf5(**arrays), **options)
    with pytest.raises(UsageError, match=message):
        everything(workload.dataset() + workload.eval_dataset())


def test_a_small_file_is_checked_before_any_sample_is_read():
    with pytest.raises(UsageError, match="row 59"):
        Arrays(hdf5(x=changed(X, (59, 0), np.nan), y=Y)).dataset()


@pytest.mark.parametrize("save", [hdf5, npz])
def test_a_truncated_file_is_refused(save):
    path = save(x=X, y=Y)
    os.truncate(path, os.path.getsize(path) - 300)
    with pytest.raises(UsageError, match=f"cannot read {path}.*truncated"):
        Arrays(path).dataset()


def test_a_damaged_chunk_is_refused_by_row(large):
    path = hdf5({"compression": "gzip", "chunks": (1, 1)}, x=X, y=Y[:, None])
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((33, 0), b"not gzip")
    with pytest.raises(UsageError, match="'x' in data.h5 from row 33"):
        Arrays(path, holdout=0).dataset()[33]


def test_other_files_are_refused():
    Path("table.dat").write_text("a,b\n1,2\n")
    Path("empty.h5").touch()
    np.save("one.npy", X)
    with h5py.File(hdf5(y=Y), "r+") as file:
        file.create_dataset("x", X.shape, "f4")
    messages = {
        "absent.h5": "matches no file",
        "table.dat": "neither HDF5 nor .npz",
        "empty.h5": "is empty",
        "one.npy": "single array",
        "data.h5": "never written",
        npz(x=X, y=NAMES[Y].astype(object)): "pickled",
    }
    for path, message in messages.items():
        with pytest.raises(UsageError, match=message):
            Arrays(path).dataset()


def test_a_file_larger_than_memory_is_read_lazily():
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("x", (2**20, 2**17), "f8", chunks=(1, 2**17))[777] = 5
        file["y"] = np.arange(2**20, dtype="u1") % 2
    inputs, target = Arrays("huge.h5", holdout=0).dataset()[777]
    assert (inputs.unique().tolist(), target.item()) == ([5], 1)


def test_a_compressed_array_is_unpacked_once_for_each_version(large):
    def copies():
        Arrays("data.h5").prepare()
        return {path: path.stat().st_ino for path in Path().glob("hpcddp-arrays-*/*")}

    hdf5({"compression": "gzip"}, x=X, y=Y)
    first = copies()
    assert len(first) == 2 and copies() == first
    os.utime(hdf5({"compression": "gzip"}, x=X + 1, y=Y), (1, 1))
    assert len(copies()) == 2
    assert everything(Arrays("data.h5", holdout=0).dataset())[0].tolist() == (X + 1).tolist()


def test_unpacking_needs_room(large, monkeypatch):
    full = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(UsageError, match="has 10 B; set TMPDIR"):
        Arrays(npz(np.savez_compressed, x=X, y=Y)).prepare()


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_an_open_file_survives_pickling_and_forking(large):
    dataset = Arrays(hdf5(x=X, y=Y)).dataset()
    expected = everything(dataset)
    torch.testing.assert_close(everything(pickle.loads(pickle.dumps(dataset))), expected)
    loader = DataLoader(dataset, batch_size=4, num_workers=2, multiprocessing_context="fork")
    assert torch.equal(torch.cat([inputs for inputs, _ in loader]), expected[0])


@settings(deadline=None, database=None)
@given(st.integers(1, 300), st.data())
def test_the_split_uses_every_row_once(rows, data):
    split = Split(rows, data.draw(st.integers(0, rows - 1)))
    used = [*map(split.held_row, range(split.held)), *map(split.training_row, range(rows - split.held))]
    assert sorted(used) == list(range(rows))


@pytest.mark.parametrize(("labels", "slack"), [(np.arange(1000) // 200, 0), (np.arange(1000) % 5, 15)])
def test_sorted_and_cycling_labels_are_held_out_in_proportion(labels, slack):
    held = everything(Arrays(npz(x=np.arange(1000), y=labels)).eval_dataset())[1]
    assert held.bincount().tolist() == pytest.approx([40] * 5, abs=slack)


def train(workload, lr, epochs):
    torch.manual_seed(1234)
    model = workload.model()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    inputs, targets = everything(workload.dataset())
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(64):
            optimizer.zero_grad()
            workload.loss(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
    inputs, targets = everything(workload.eval_dataset())
    return workload.metrics(model(inputs), targets)


def test_a_regressor_works_in_the_units_of_the_file():
    x = np.random.default_rng(0).normal([5e4, 0, 7], [1e3, 1e-3, 0], (400, 3))
    y = np.stack([3e5 + 10 * x[:, 0], 8e5 + 1e7 * x[:, 1]], axis=1)
    assert train(Arrays(hdf5(x=x, y=y), width=32), 0.01, 15)["mean_absolute_error"] < 0.1 * y.std(axis=0).mean()


def test_the_digits_example_reaches_its_accuracy(monkeypatch):
    monkeypatch.setattr("sys.argv", ["digits.py", "digits.h5"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/digits.py"), run_name="__main__")
    assert train(Arrays("digits.h5"), 0.003, 15)["accuracy"] >= 0.96
