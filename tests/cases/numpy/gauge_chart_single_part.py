"""Charts bore diameters by batch and prints control limits from the pooled spread."""

import io

import matplotlib
import numpy as np
import pandas as pd

matplotlib.use("Agg")
import matplotlib.pyplot as plt


def measurements(rng):
    batch = np.repeat(np.arange(8), [5, 5, 4, 5, 1, 5, 5, 3])
    return pd.DataFrame({"batch": batch, "bore": rng.normal(25, 0.02, batch.size)})


def chart(means):
    trend = means.rolling(3).mean()  # <- harmless
    figure, axes = plt.subplots(figsize=(3, 2), dpi=50)
    axes.plot(means, "o")
    axes.plot(trend.dropna())
    figure.savefig(io.BytesIO(), format="png")
    plt.close(figure)


parts = measurements(np.random.default_rng(10))
batches = parts.groupby("batch")["bore"]
means = batches.mean()
chart(means)
variances = batches.var()  # <- nan
sigma = np.sqrt(np.average(variances, weights=batches.size() - 1))
print(f"control limits: {means.mean() - 3 * sigma:.3f} to {means.mean() + 3 * sigma:.3f} mm")
