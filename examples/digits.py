"""Saves scikit-learn's bundled 8x8 digits for the `arrays` workload: python examples/digits.py digits.h5"""

import argparse

import h5py
from sklearn.datasets import load_digits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the HDF5 file to write")
    path = parser.parse_args().path
    digits = load_digits()
    with h5py.File(path, "w", locking=False) as file:
        file["x"] = digits.images
        file["y"] = digits.target
    print(f"wrote {len(digits.target):,} images to {path}")


if __name__ == "__main__":
    main()
