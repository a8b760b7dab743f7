import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hpcddp.cli import main
from hpcddp.compare import reader as stored
from hpcddp.storage.hdf5 import Table, escape, open_snapshot, read_tables, unescape, widen, write_tables
from tests.unit.run_files import model, write_model, write_snapshot

GOOD = model()


@pytest.fixture
def compare(capsys):
    """Run the command, and return its exit status and JSON with the tensors by name."""

    def run(*words):
        status = main(["compare", "--json", *map(str, words)])
        body = json.loads(capsys.readouterr().out)
        return status, body | {"tensors": {entry["name"]: entry for entry in body["tensors"]}}

    return run


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main(["compare", *map(str, words)]) == 2
        return capsys.readouterr().err

    return run


def flipped(array):
    changed = array.copy()
    changed.reshape(-1).view(np.uint8)[-array.itemsize] ^= 1
    return changed


def replace_dataset(path, place, array):
    with h5py.File(path, "r+") as file:
        del file[place]
        file[place] = array


def copies(count):
    """Ranks with groups of their own, so that one can be edited alone."""
    return [dict(GOOD) for _ in range(count)]


class TestFormat:
    @given(st.text(st.sampled_from("%/\0.25EF0aé")))
    @example("%2E")
    def test_any_name_becomes_one_link_and_comes_back(self, name):
        link = escape(name)
        assert link not in ("", ".") and not {"/", "\0"} & set(link)
        assert unescape(link) == name

    @pytest.mark.parametrize(
        ("dtype", "bits", "values"),
        [
            ("bfloat16", np.uint16([0x3F80, 0xC049, 1, 0xFF80, 0x7F81]), [1, -3.140625, 2**-133, -np.inf, np.nan]),
            ("float8_e4m3fn", np.uint8([0x38, 0x7E, 0x81, 0x78, 0xFF]), [1, 448, -(2**-9), 256, np.nan]),
            ("float8_e5m2", np.uint8([0x3C, 0x7B, 0x81, 0xFC, 0x7D]), [1, 57344, -(2**-16), -np.inf, np.nan]),
            ("float8_e4m3fnuz", np.uint8([0x40, 0x7F, 0x80]), [1, 240, np.nan]),
            ("bfloat16", np.array(0x4000, np.uint16), 2),
            ("complex64", np.complex64([1 + 2j]), [1 + 2j]),
            ("bool", np.array([True, False]), [1, 0]),
        ],
    )
    def test_widen(self, dtype, bits, values):
        wide = widen(bits, dtype)
        assert wide.dtype == (np.complex128 if dtype == "complex64" else np.float64)
        np.testing.assert_array_equal(wide, values)

    @pytest.mark.parametrize("ranks", [2, 2000])
    def test_tables_round_trip(self, tmp_path, ranks):
        names = ["weights/a/é", "weights/\0", "grads/"]
        values = np.random.default_rng(0).integers(0, 2**64, (ranks, 3, 2), np.uint64)
        order = np.arange(ranks)
        tables = [Table(order + n, names, values, order[::-1], values[..., 0] > 2**63, np.ones(3)) for n in range(11)]
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.attrs["format_version"] = 1
            write_tables(file, tables)
        with open_snapshot(tmp_path / "a.h5") as file:
            np.testing.assert_equal([vars(t) for t in read_tables(file)], [vars(t) for t in tables])

    def test_unusable_files_name_their_cause(self, tmp_path, refusal):
        path = tmp_path / "a.h5"
        assert "does not exist" in refusal(path)
        assert "neither parity/step-*.h5 nor model.h5" in refusal(tmp_path)
        whole = write_snapshot(path, [GOOD] * 2).read_bytes()
        for content, cause in ((b"", "is empty"), (b"text" * 50, "not an HDF5 file"), (whole[:-99], "is truncated")):
            path.write_bytes(content)
            assert cause in refusal(path)
        for attrs, cause in (
            ({}, "not an hpcddp"),
            ({"format_version": 3}, "upgrade"),
            ({"format_version": 1}, "root"),
        ):
            with h5py.File(path, "w") as file:
                file.attrs.update(attrs)
            assert cause in refusal(path)
        path.write_bytes(whole.replace(b"SNOD", b"XXXX"))
        assert "damaged" in refusal(path)
        path.write_bytes(whole)
        replace_dataset(path, "digests/0/variant", [0, 5])
        assert "damaged digest table" in refusal(path)

    @pytest.mark.parametrize("value", ["-1", "nan", "inf", "small"])
    def test_bad_tolerance(self, refusal, value):
        assert "finite number of 0 or more" in refusal("a.h5", f"--atol={value}")


class TestOneFile:
    def test_healthy_ranks_are_read_once(self, tmp_path, compare, monkeypatch):
        reads = []
        monkeypatch.setattr(
            "hpcddp.compare.ranks.scan", lambda data, name: reads.append(name) or stored.scan(data, name)
        )
        status, found = compare(write_snapshot(tmp_path / "a.h5", [GOOD] * 64))
        assert (status, found["status"]) == (0, "equal")
        assert sorted(reads) == sorted(found["tensors"]) == sorted(GOOD)

    @pytest.mark.parametrize("culprit", [0, 3])
    def test_one_bit_names_rank_and_host(self, tmp_path, compare, capsys, culprit):
        held = [model(weights__w=flipped(GOOD["weights/w"])) if rank == culprit else GOOD for rank in range(4)]
        path = write_snapshot(tmp_path / "a.h5", held)
        status, found = compare(path)
        entry = found["tensors"]["weights/w"]
        assert (status, entry["ranks"], entry["hosts"]) == (3, [culprit], [f"node{culprit // 2}"])
        assert 0 < entry["difference"] < 1e-7 and entry["detail"] == "1 of 35 values not identical"
        assert main(["compare", str(path)]) == 3
        assert capsys.readouterr().out.endswith(f"1 of 5 tensors failed, at rank {culprit} on node{culprit // 2}\n")

    def test_a_tie_names_everyone(self, tmp_path, compare):
        _, found = compare(write_snapshot(tmp_path / "a.h5", [GOOD, model(grads__b=GOOD["grads/b"] + 1)]))
        assert found["tensors"]["grads/b"]["ranks"] == [0, 1]

    def test_tolerance_excuses_only_the_ranks_within_it(self, tmp_path, compare):
        near, far = (model(weights__b=GOOD["weights/b"] + step) for step in (1e-6, 1e-2))
        path = write_snapshot(tmp_path / "a.h5", [GOOD, GOOD, near, far])
        assert compare(path, "--atol", 1e-5)[1]["tensors"]["weights/b"]["ranks"] == [3]
        assert compare(path, "--rtol", 0.1)[0] == 0

    @pytest.mark.parametrize("edit", [flipped, np.transpose, np.float64, lambda array: array * np.nan])
    def test_edited_data_is_noticed_although_digests_agree(self, tmp_path, compare, edit):
        path = write_snapshot(tmp_path / "a.h5", copies(3))
        replace_dataset(path, "ranks/1/weights/w", GOOD["weights/w"])
        assert compare(path)[0] == 0
        replace_dataset(path, "ranks/1/weights/w", edit(GOOD["weights/w"]))
        status, found = compare(path)
        assert (status, found["tensors"]["weights/w"]["ranks"]) == (3, [1])

    @pytest.mark.parametrize(("change", "verdict"), [(1, "different"), (np.nan, "non_finite")])
    def test_edited_logical_copy(self, tmp_path, compare, change, verdict):
        path = write_snapshot(tmp_path / "a.h5", copies(2))
        replace_dataset(path, "weights/b", GOOD["weights/b"] + change)
        status, found = compare(path)
        assert (status, found["tensors"]["weights/b"]["status"]) == (3, verdict)

    @pytest.mark.parametrize(("place", "said"), [("ranks/2", "lacks rank 2 on node1"), ("ranks/2/grads/b", "missing")])
    def test_what_is_missing_is_never_a_pass(self, tmp_path, capsys, place, said):
        path = write_snapshot(tmp_path / "a.h5", copies(3))
        with h5py.File(path, "r+") as file:
            del file[place]
        assert main(["compare", str(path)]) == 3
        assert said in capsys.readouterr().out

    def test_a_gradient_that_one_rank_lacks(self, tmp_path, compare):
        _, found = compare(write_snapshot(tmp_path / "a.h5", [GOOD, GOOD, model(grads__b=None)]))
        assert found["tensors"]["grads/b"]["detail"] == "absent on rank 2"

    def test_digests_stand_in_for_what_was_left_out(self, tmp_path, compare):
        assert compare(write_snapshot(tmp_path / "a.h5", [GOOD] * 4, keep=([], [])))[0] == 0
        bad = model(weights__w=GOOD["weights/w"] + 1, grads__w=-GOOD["grads/w"], grads__b=np.float32([np.nan] * 5))
        path = write_snapshot(tmp_path / "a.h5", [GOOD, GOOD, bad, GOOD], keep=([0, 2], ["weights/w"]))
        failed = {name: (e["ranks"], e["detail"]) for name, e in compare(path)[1]["tensors"].items() if e["ranks"]}
        assert failed == {
            "weights/w": ([2], "35 of 35 values not identical"),
            "grads/w": ([2], "by digest"),
            "grads/b": ([2], "NaN or inf"),
        }

    def test_optimizer_state_is_compared_by_digest(self, tmp_path, compare):
        held = [GOOD | {"optimizer/w:exp_avg": np.float32([value])} for value in (1, 1, 2)]
        assert compare(write_snapshot(tmp_path / "a.h5", held[:2]))[0] == 0
        assert compare(write_snapshot(tmp_path / "a.h5", held))[1]["tensors"]["optimizer/w:exp_avg"]["ranks"] == [2]

    def test_only_true_peers_are_compared(self, tmp_path, compare):
        held = [model(weights__b=np.float32([rank % 2]), buffers__mean=np.float32([rank])) for rank in range(4)]
        path = write_snapshot(tmp_path / "a.h5", held, peers=[[0, 2], [1, 3]], local=["buffers/mean"])
        with h5py.File(path, "r+") as file:
            for rank in (0, 1):
                file[f"ranks/{rank}/weights/b"].attrs.update(offset=[rank], shape=[2])
        replace_dataset(path, "weights/b", np.float32([0, 1]))
        status, found = compare(path)
        assert (status, found["tensors"]["buffers/mean"]["status"]) == (0, "local")

    @pytest.mark.parametrize(
        ("name", "value", "status"),
        [
            ("weights/x", np.float32([np.inf]), 3),
            ("weights/x", np.uint16([0x7FC0]), 3),
            ("buffers/x", np.float32([np.nan]), 3),
            ("buffers/x", np.float32([-np.inf]), 0),
        ],
    )
    def test_equal_but_not_finite(self, tmp_path, compare, name, value, status):
        path = write_snapshot(tmp_path / "a.h5", [GOOD | {name: value}] * 2)
        assert compare(path)[0] == compare(path, path)[0] == status

    def test_comparing_nothing_says_why(self, tmp_path, refusal):
        path = tmp_path / "a.h5"
        assert "one rank" in refusal(write_snapshot(path, [GOOD]))
        assert "nothing is replicated" in refusal(write_snapshot(path, [GOOD] * 2, peers=[[0], [1]]))
        assert "is a model.h5" in refusal(write_model(path, GOOD))
        assert "--snapshot-limit" in refusal(write_snapshot(path, [GOOD] * 2, keep=([], [])), path)


def train(lr, parts):
    """20 steps of SGD on a small MLP in fp32, summing each batch's gradient in `parts` pieces."""
    random = np.random.default_rng(0)
    w1, w2 = (random.uniform(-1, 1, shape).astype(np.float32) / shape[0] ** 0.5 for shape in ((10, 128), (128, 5)))
    for _ in range(20):
        g1, g2 = np.zeros_like(w1), np.zeros_like(w2)
        for x in np.split(random.normal(size=(16, 10)).astype(np.float32), parts):
            hidden = np.maximum(x @ w1, 0)
            error = (hidden @ w2 - x[:, :5]) / 40
            g1 += x.T @ (error @ w2.T * (hidden > 0))
            g2 += hidden.T @ error
        w1, w2 = w1 - lr * g1, w2 - lr * g2
    return {"weights/1": w1, "weights/2": w2, "grads/1": g1, "grads/2": g2}


class TestTwoFiles:
    @pytest.fixture
    def against(self, tmp_path, compare):
        def run(first, second, *words, **settings):
            a = write_snapshot(tmp_path / "a.h5", [first])
            return compare(a, write_snapshot(tmp_path / "b.h5", [second], **settings), *words)

        return run

    def test_defaults_accept_summation_order_and_not_a_learning_rate(self, against):
        assert against(train(0.001, 2), train(0.001, 4))[0] == 0
        assert against(train(0.001, 2), train(0.001, 4), "--rtol=0", "--atol=0")[0] == 3
        _, found = against(train(0.001, 2), train(0.0011, 2))
        assert found["tensors"]["weights/1"]["status"] == found["tensors"]["weights/2"]["status"] == "different"

    @pytest.mark.parametrize(("step", "precision", "status"), [(3e-7, "fp32", 0), (1e-5, "fp32", 3), (1e-4, "bf16", 0)])
    def test_default_for_weights(self, against, step, precision, status):
        assert against(GOOD, model(weights__w=GOOD["weights/w"] + step), precision=precision)[0] == status

    @pytest.mark.parametrize(("noise", "status"), [(3e-7, 0), (1e-4, 3)])
    def test_a_zero_gradient_may_hold_rounding_noise(self, against, noise, status):
        assert against(model(grads__b=np.float32([noise])), model(grads__b=np.float32([-noise])))[0] == status

    def test_integers_are_exact(self, against):
        assert against(model(buffers__count=np.array(2**60)), model(buffers__count=np.array(2**60 + 1)))[0] == 3

    def test_an_infinity_on_one_side_is_valid_json(self, against):
        _, found = against(model(buffers__mask=np.float32([0])), model(buffers__mask=np.float32([-np.inf])))
        entry = found["tensors"]["buffers/mask"]
        assert (entry["status"], entry["difference"]) == ("different", None)

    def test_missing_tensors_shapes_and_steps(self, against):
        _, found = against(GOOD, model(weights__b=None, weights__w=GOOD["weights/w"].T))
        assert found["tensors"]["weights/b"]["detail"] == "not in B"
        assert found["tensors"]["weights/w"]["detail"] == "shape [5, 7] in A, [7, 5] in B"
        status, found = against(GOOD, GOOD, step=30)
        assert (status, found["steps"]) == (3, [20, 30]) and "steps differ" in found["problems"][0]

    @pytest.mark.parametrize(
        ("settings", "note"),
        [
            ({"seed": 2}, "seed differs (1 in A, 2 in B)"),
            ({"global_batch_size": 32}, "global batch size differs"),
            ({"batch_sensitive": True, "data_ranks": 4}, "split differently"),
        ],
    )
    def test_notes_on_how_the_runs_differ(self, against, settings, note):
        assert note in against(GOOD, GOOD, **settings)[1]["notes"][0]

    def test_another_split_alone_earns_no_note(self, against):
        assert against(GOOD, GOOD, data_ranks=4)[1]["notes"] == []

    def test_folders_and_model_files(self, tmp_path, compare):
        for step in (20, 3):
            write_snapshot(tmp_path / f"a/parity/step-{step:08}.h5", [GOOD] * 2, step=step)
        write_model(tmp_path / "a/model.h5", GOOD)
        write_model(tmp_path / "b/model.h5", GOOD)
        status, found = compare(tmp_path / "a", tmp_path / "b")
        assert [Path(file).name for file in found["files"]] == ["step-00000020.h5", "model.h5"]
        assert (status, found["tensors"]["grads/w"]["status"]) == (0, "skipped")
        assert "only weights and buffers" in found["notes"][0]

    @pytest.mark.parametrize("shape", [(100,), (1, 100), (3, 4, 9), (50, 2)])
    def test_slabs_are_bounded_and_miss_nothing(self, against, monkeypatch, shape):
        monkeypatch.setattr(stored, "SLAB_ELEMENTS", 8)
        zeros = np.zeros(shape, np.float32)
        assert max(zeros[index].size for index in stored.slabs(shape)) <= 8
        _, found = against({"weights/w": zeros}, {"weights/w": zeros + 1})
        assert found["tensors"]["weights/w"]["detail"] == f"{zeros.size} of {zeros.size} values not identical"


def test_odd_tensors_print_on_one_line(tmp_path, capsys):
    path = write_snapshot(tmp_path / "a.h5", [{"weights/a/b\n": np.zeros((0, 3)), "weights/": np.complex64([1j])}] * 2)
    for files in ([path], [path, path]):
        assert main(["compare", *map(str, files)]) == 0
        assert "weights/a/b\\n  equal" in capsys.readouterr().out


def test_offline_commands_import_neither_torch_nor_mpi(tmp_path):
    write_snapshot(tmp_path / "parity/step-00000020.h5", [GOOD] * 2)
    script = (
        "import sys; from hpcddp.cli import main; "
        "print([main([c, sys.argv[1]]) for c in ('compare', 'report')], {'torch', 'mpi4py'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == "[0, 0] set()", done.stderr
