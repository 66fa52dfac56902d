"""Calibrates a thermal image, patches its dead pixels from their neighbours and saves it."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage


def calibrate(counts, cold, hot):
    with np.errstate(divide="ignore", invalid="ignore"):
        return 10 + 50 * (counts - cold) / (hot - cold)  # <- harmless


def patch(image):
    dead = ~np.isfinite(image)
    nearest = ndimage.distance_transform_edt(dead, return_distances=False, return_indices=True)
    return image[tuple(nearest)], int(dead.sum())


rng = np.random.default_rng(17)
gain = rng.normal(40, 2, (24, 32))
gain[rng.random(gain.shape) < 0.03] = 0
cold, hot = 900 + 10 * gain, 900 + 60 * gain
wall = 18 + 12 * np.exp(-(np.linspace(-3, 3, 32) ** 2))
counts = np.round(900 + wall * gain + rng.normal(0, 0.7, gain.shape))

celsius, patched = patch(calibrate(counts, cold, hot))
with tempfile.TemporaryDirectory() as folder:
    np.save(Path(folder) / "wall.npy", ndimage.gaussian_filter(celsius, 1))
    saved = np.load(Path(folder) / "wall.npy")
print(f"patched {patched} pixels; warmest spot {saved.max():.1f} C")
