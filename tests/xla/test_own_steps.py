"""A train_step with two optimizers, all_gather and SyncBatchNorm on XLA."""

from tests.xla.test_launches import devices, launch, seen


def test_they_match_a_plain_loop_and_settle_on_graphs_that_read_nothing(tmp_path):
    found = seen(launch("own_steps", cwd=tmp_path, **devices(2)))
    assert len(found) == 4
    assert {name: each for name, each in found.items() if each["gap"] > 1e-5 or each["late"] != [0, 0]} == {}
