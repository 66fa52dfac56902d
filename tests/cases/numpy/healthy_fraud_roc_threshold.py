"""Trains a tree on card payments with missing distances and picks an alarm threshold."""

import numpy as np
from sklearn.metrics import auc, roc_curve
from sklearn.tree import DecisionTreeClassifier


def payments(rng, count):
    fraud = rng.random(count) < 0.25
    amount = rng.lognormal(3 + fraud, 0.7)
    distance = rng.exponential(5 + 20 * fraud)
    distance[rng.random(count) < 0.15] = np.nan  # <- harmless
    return np.column_stack([amount, distance]), fraud


def main():
    rng = np.random.default_rng(16)
    model = DecisionTreeClassifier(max_depth=3, min_samples_leaf=15, random_state=0).fit(*payments(rng, 400))
    features, fraud = payments(rng, 200)
    risk = model.predict_proba(features)[:, 1]
    false_alarms, caught, thresholds = roc_curve(fraud, risk)  # <- harmless
    best = np.argmax(caught - false_alarms)
    print(f"area under the curve: {auc(false_alarms, caught):.3f}")
    print(f"alarm at {thresholds[best]:.3f} catches {caught[best]:.0%} of fraud")


if __name__ == "__main__":
    main()
