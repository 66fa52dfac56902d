"""Finds cells in a micrograph, drops the specks and saves the centre of each cell."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage


def micrograph(rng):
    image = rng.uniform(0, 0.1, (48, 48))
    for row, column, size in [(5, 6, 7), (18, 30, 1), (28, 10, 6), (37, 35, 8)]:
        image[row : row + size, column : column + size] += 1
    return image


def segment(image):
    labels, count = ndimage.label(image > 0.5)
    areas = np.bincount(labels.ravel())
    labels[areas[labels] < 4] = 0
    return labels, count


def main():
    image = micrograph(np.random.default_rng(6))
    labels, count = segment(image)
    centres = ndimage.center_of_mass(image, labels, range(1, count + 1))  # <- nan
    microns = 0.65 * np.array(centres)
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder) / "centres.csv", microns, fmt="%.2f", delimiter=",", header="y,x")
    print("saved", len(microns), "centres")


if __name__ == "__main__":
    main()
