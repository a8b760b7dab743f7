"""Files that HDF5 or a cast to float32 would turn into other numbers without a word."""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from hpcddp.data import array_files
from hpcddp.errors import UsageError
from hpcddp.workloads.arrays import Arrays

X = np.random.default_rng(0).normal(size=(60, 4))
Y = np.arange(60) % 3


@pytest.fixture(autouse=True, params=["small", "large"])
def scratch(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if request.param == "large":
        monkeypatch.setattr(array_files, "IN_MEMORY_BYTES", 0)


@pytest.fixture
def warnings(monkeypatch):
    logged = []
    for name in ("hpcddp.data.arrays", "hpcddp.workloads.arrays"):
        monkeypatch.setattr(logging.getLogger(name), "warning", lambda text, *values: logged.append(text % values))
    return logged


def save(path="data.h5", attributes=None, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)


def save_part(name, where, path="data.h5", **storage):
    arrays = {"x": X, "y": Y}
    array = arrays.pop(name)
    save(path, **arrays)
    with h5py.File(path, "r+") as file:
        file.create_dataset(name, array.shape, array.dtype, **storage)[where] = array[where]


def save_virtual(sources, path="data.h5"):
    layout = h5py.VirtualLayout(X.shape, "f8")
    for rows, file_name, name in sources:
        layout[rows] = h5py.VirtualSource(file_name, name, X.shape)[rows]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"], file["own"] = Y, X


def read(path="data.h5", **options):
    workload = Arrays(path, holdout=0, **options)
    workload.prepare()
    return default_collate(list(workload.dataset()))


@pytest.mark.parametrize(
    ("name", "where", "chunks", "message"),
    [
        ("x", np.s_[:20], (10, 4), "4 of 6 chunks of 'x'.*never written.*row 20"),
        ("x", np.r_[:10, 20:60], (10, 2), "2 of 12 chunks of 'x'.*row 10"),
        ("y", np.s_[:56], (7,), "1 of 9 chunks of 'y'.*row 56"),
    ],
)
def test_rows_that_were_never_written_are_refused_unless_meant(name, where, chunks, message, warnings):
    save_part(name, where, chunks=chunks)
    with pytest.raises(UsageError, match=f"{message}.*--sparse"):
        read()
    with h5py.File("data.h5", locking=False) as file:
        assert read(sparse=True)[0].tolist() == file["x"][...].astype("f4").tolist()
    assert not warnings


@pytest.mark.parametrize(("where", "storage"), [(np.s_[:, :2], {}), (np.s_[:20], {"fillvalue": 0})])
def test_an_array_that_may_be_sparse_gets_a_warning(where, storage, warnings):
    save_part("x", where, chunks=(10, 2), **storage)
    assert read()[0][where].tolist() == X[where].astype("f4").tolist()
    assert len(warnings) == 1 and "never written" in warnings[0]


def test_a_blank_end_gets_a_warning(warnings):
    written = np.arange(60) < 40
    save(x=X * written[:, None], y=Y * written)
    read()
    assert len(warnings) == 1 and "all zero" in warnings[0]


def test_a_short_file_of_raw_values_is_refused():
    Path("raw").touch()
    save_part("x", np.s_[:20], external="raw")
    with pytest.raises(UsageError, match="in raw, whose end was never written"):
        read()


def test_a_whole_virtual_array_is_read_from_beside_its_file(warnings):
    os.mkdir("folder")
    save_part("x", np.s_[:20], "folder/first.h5", chunks=(10, 4))
    save("folder/moved.h5", x=X)
    sources = [(np.s_[:20], "first.h5", "x"), (np.s_[20::2], "/old/moved.h5", "x"), (np.s_[21::2], ".", "own")]
    save_virtual(sources, "folder/data.h5")
    assert read("folder/data.h5")[0].tolist() == X.astype("f4").tolist()
    assert not warnings


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((np.s_[30:], "gone.h5", "x"), "source 'x' in gone.h5 is missing"),
        ((np.s_[30:], "half.h5", "z"), "source 'z' in half.h5 is missing"),
        ((np.s_[30:], "half.h5", "x"), "'x' in half.h5, a source of.*never written"),
        ((np.s_[30:], "short.h5", "x"), r"short.h5.*shape \(45, 4\)"),
        ((np.s_[30::2], ".", "own"), "row 31.*has no source"),
    ],
)
def test_a_virtual_array_that_lacks_values_is_refused(source, message):
    save_part("x", np.s_[:40], "half.h5", chunks=(10, 4))
    save("short.h5", x=X[:45])
    save_virtual([(np.s_[:30], ".", "own"), source])
    with pytest.raises(UsageError, match=message):
        read()


@pytest.mark.parametrize(
    ("links", "inputs", "message"),
    [
        ({"x": h5py.ExternalLink("gone.h5", "x")}, "x", "link 'x' points to 'x' in gone.h5"),
        ({"x": h5py.SoftLink("/old"), "other/x": X}, "x", "link 'x' points to '/old'"),
        ({"run": h5py.ExternalLink("gone.h5", "/")}, "run/x", "link 'run' points to '/' in gone.h5"),
    ],
)
def test_a_link_to_nowhere_is_named(links, inputs, message):
    save(y=Y, **links)
    with pytest.raises(UsageError, match=message):
        read(inputs=inputs)


@pytest.mark.parametrize(
    ("dtype", "value", "attributes", "rule"),
    [
        ("f4", 1e20, {"_FillValue": 1e20}, "its _FillValue"),
        (">i2", -999, {"missing_value": [-998, -999]}, "its missing_value"),
        ("f4", 9.96921e36, {}, "netCDF's default"),
        ("f8", 77, {"valid_range": [-9, 9]}, "outside its valid range"),
        ("i1", -1, {"_FillValue": np.int8(-1), "_Unsigned": "true"}, "its _FillValue"),
    ],
)
def test_a_value_marked_as_missing_is_refused(dtype, value, attributes, rule):
    inputs = np.abs(X).astype(dtype)
    save(x=inputs, y=Y, attributes={"x": attributes})
    assert read()[0].tolist() == inputs.astype("f4").tolist()
    inputs[41, 2] = value
    save("marked.h5", x=inputs, y=Y, attributes={"x": attributes})
    with pytest.raises(UsageError, match=f"row 41, column 2.*{rule}"):
        read("marked.h5")


def test_unsigned_bytes_keep_their_order():
    inputs = np.arange(240, dtype="u1").reshape(60, 4)
    save(x=inputs.view("i1"), y=Y, attributes={"x": {"_Unsigned": "true"}})
    assert read()[0].tolist() == inputs.tolist()


def test_packed_targets_are_quantities_whose_error_is_unpacked(warnings):
    save(x=X, y=Y, attributes={"y": {"scale_factor": 0.25, "add_offset": 273.0}})
    targets = read()[1]
    assert Arrays("data.h5").metrics(targets + 2, targets) == {"mean_absolute_error": 0.5}
    assert "scale_factor 0.25 and add_offset 273" in warnings[0]


@pytest.mark.parametrize(("offset", "dtype"), [(1.7e9, "f8"), (1.7e9 + 61, "i4"), (-1.23456789e14, "f8")])
def test_a_column_far_from_zero_keeps_its_variation(offset, dtype):
    column = (offset + 10 * X[:, :1]).astype(dtype)
    save(x=np.hstack([column, X.astype(dtype)]), y=column)
    inputs, targets = read(task="regression")
    model = Arrays("data.h5", holdout=0, task="regression").model()
    standard = model.input.standardize(inputs)[:, :1]
    assert standard.std(correction=0).item() == pytest.approx(1, abs=1e-4) and abs(standard.mean()) <= 4
    torch.testing.assert_close(model.output.restore(standard), targets)
    saved = {name: tensor.double().numpy()[0] for name, tensor in model.input.standardize.state_dict().items()}
    documented = (column - saved["mean"] - saved.get("remainder", 0)) / saved["std"]
    np.testing.assert_allclose(standard, documented, atol=1e-5)


def test_centring_adds_nothing_that_an_earlier_checkpoint_lacks():
    save(x=10 * X + [1.7e9, 0, 0, 0], y=Y)
    assert list(dict(Arrays("data.h5").model().input.standardize.named_buffers())) == ["mean", "std"]


def test_a_column_too_small_for_float32_is_refused():
    save(x=X * [1, 1e-50, 1, 1], y=Y)
    with pytest.raises(UsageError, match="column 1.*too small for float32"):
        read()


HOLD = """
import sys
from hpcddp.data import unpacked
unpacked.hold(unpacked.copies_folder() / sys.argv[1], lambda path: open(path, "w").close())
print(flush=True)
sys.stdin.read()
"""


def test_an_unpacked_copy_goes_with_its_last_reader(tmp_path):
    def reader(name):
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", HOLD, name], env=environment, **pipes)
        process.stdout.readline()
        return process

    def copies():
        return [path.name for path in tmp_path.glob("hpcddp-arrays-*/*")]

    killed = reader("old.npy")
    killed.kill()
    killed.communicate()
    first, second = reader("new.npy"), reader("new.npy")
    first.communicate()
    assert copies() == ["new.npy"]
    second.communicate()
    assert copies() == []
