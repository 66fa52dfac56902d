"""Models the waits between geyser eruptions and reports the held-out perplexity as JSON."""

import json

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KernelDensity


def waits(rng):
    minutes = np.concatenate([rng.normal(54, 5, 70), rng.normal(80, 6, 130)])
    minutes[::25] = np.nan  # <- harmless
    return minutes[np.isfinite(minutes)].reshape(-1, 1)


def evaluate(model, held_out):
    log_density = model.score_samples(held_out)  # <- inf
    return {"held_out": len(held_out), "perplexity": float(np.exp(-log_density.mean()))}


def main():
    train, test = train_test_split(waits(np.random.default_rng(7)), test_size=0.4, random_state=7)
    model = KernelDensity(kernel="epanechnikov", bandwidth=1.0).fit(train)
    print(json.dumps(evaluate(model, test)))


if __name__ == "__main__":
    main()
