"""examples/classifier.py against a plain loop, which takes only the rows and their order from hpcddp."""

import json

import h5py
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import default_collate

import hpcddp
from examples.classifier import Classifier, write_data
from hpcddp.data.order import samples_at
from tests.launching import HPCDDP, ROOT, metrics_of, mpirun, run
from tests.oracle import largest_gap

KILL_AT = 15
SEED, BATCH, EVERY, PATIENCE = 1234, 32, 4, 5


def flags(folder):
    write_data(folder)
    return f"--config examples/classifier.yaml --data {folder}/cancer.csv"


def batch_of(dataset, indices):
    return default_collate([dataset[int(index)] for index in indices])


def auc_of(outputs, targets):
    return roc_auc_score(targets, torch.as_tensor(outputs).double().softmax(1)[:, 1])


def plain_loop(workload):
    """The last model, its average, the best step's outputs, and each evaluation's step, rate and AUC."""
    training, held_out = workload.dataset(), workload.eval_dataset()
    inputs, targets = batch_of(held_out, range(len(held_out)))
    torch.manual_seed(SEED)
    model = workload.model()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1)
    lines, outputs = [], []
    for step in range(1, 20 * len(training) // BATCH):
        x, y = batch_of(training, samples_at(np.arange((step - 1) * BATCH, step * BATCH), SEED, len(training)))
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        average.update_parameters(model)
        if step % EVERY == 0:
            outputs.append(model(inputs).detach())
            lines.append((step, optimizer.param_groups[0]["lr"], auc_of(outputs[-1], targets)))
            scheduler.step(lines[-1][2])
            best = np.argmax([auc for *_, auc in lines])
            if len(lines) - 1 - best == PATIENCE:
                return model, average.module, outputs[best], lines
    raise AssertionError("the plain loop did not stop early")


def check(out, folder, ranks):
    """The run read the CSV file. The plain loop, and `evaluate` on the other rank count, read the HDF5 files."""
    files = f"{folder}/cancer-*.h5"
    model, average, best_outputs, lines = plain_loop(Classifier(files, width=16))
    assert lines[-1][0] > KILL_AT and lines[-1][1] < lines[0][1]
    logged = [(line["step"], line["lr"], line["eval"]["auc"]) for line in metrics_of(out) if "eval" in line]
    np.testing.assert_allclose(logged, lines, rtol=1e-9)
    assert largest_gap(hpcddp.load_weights(out), model) < 1e-4
    assert largest_gap(hpcddp.load_weights(out / "model-ema.h5"), average) < 1e-4

    words = f"evaluate {out} --best --backend cpu --batch-size {ranks * 2 - 3} --targets y --predictions {folder}/p.h5"
    done = run([*mpirun(5 - ranks), *HPCDDP, *words.split(), "--data", files], ROOT)
    assert done.status == 0, done
    with h5py.File(folder / "p.h5") as file:
        outputs, targets, reported = file["outputs"][()], file["targets"][()], json.loads(file.attrs["metrics"])
    np.testing.assert_allclose(outputs, best_outputs, atol=1e-3)
    assert reported["auc"] == pytest.approx(auc_of(outputs, targets), rel=1e-12)
    assert reported["auc"] == pytest.approx(max(auc for *_, auc in lines), rel=1e-12)
