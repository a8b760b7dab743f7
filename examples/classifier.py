"""A classifier for scikit-learn's breast cancer set, with AUC, a plateau scheduler, averaging and early stopping.

python examples/classifier.py data
mpirun -n 2 python -m hpcddp --config examples/classifier.yaml --out runs/cancer
mpirun -n 3 python -m hpcddp evaluate runs/cancer --best --predictions predictions.h5

For the same rows as HDF5 files, add: --data 'data/cancer-*.h5' --targets y
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hpcddp.workloads.arrays import Arrays


@dataclass
class Classifier(Arrays):
    def scheduler(self, optimizer, steps):
        return ReduceLROnPlateau(optimizer, mode="max", factor=0.5, patience=1)  # it is given --monitor's metric

    def score(self, outputs, targets):
        odds = outputs[:, 1] - outputs[:, 0]
        return {"auc": roc_auc_score(targets, odds), "average_precision": average_precision_score(targets, odds)}


def write_data(folder: Path) -> None:
    cancer = load_breast_cancer()
    folder.mkdir(parents=True, exist_ok=True)
    header = ",".join([*cancer.feature_names, "benign"])
    rows = np.column_stack([cancer.data, cancer.target])
    np.savetxt(folder / "cancer.csv", rows, "%.10g", ",", header=header, comments="")
    for number, part in enumerate(np.array_split(np.arange(len(rows)), 4)):
        with h5py.File(folder / f"cancer-{number}.h5", "w", locking=False) as file:
            file["x"], file["y"] = cancer.data[part], cancer.target[part]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the data set as cancer.csv, and as four HDF5 files.")
    parser.add_argument("folder", type=Path)
    write_data(parser.parse_args().folder)
