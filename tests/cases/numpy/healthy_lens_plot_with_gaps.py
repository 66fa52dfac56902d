"""Plots a thin lens's image distance, breaking the line where the image runs off to infinity."""

import tempfile
from pathlib import Path

import matplotlib
import numpy as np

matplotlib.use("Agg")
import matplotlib.pyplot as plt

FOCAL = 50.0


def image_distance(subject):
    with np.errstate(divide="ignore"):
        image = FOCAL * subject / (subject - FOCAL)  # <- harmless
    image[np.abs(image) > 600] = np.nan  # <- harmless
    return image


subject = np.arange(10.0, 201.0)
image = image_distance(subject)
figure, axes = plt.subplots(figsize=(3, 2), dpi=50)
axes.plot(subject, image)
axes.set_ylim(np.nanmin(image), np.nanmax(image))
with tempfile.TemporaryDirectory() as folder:
    figure.savefig(Path(folder) / "lens.png")
print("points drawn:", np.isfinite(image).sum())
print("axis from {:.0f} to {:.0f} mm".format(*axes.get_ylim()))
