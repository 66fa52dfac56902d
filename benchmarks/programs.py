"""Ordinary programs for `front_doors.py`. Usage: NAME SIZE, or as a test file with both in `PROGRAM`."""

import os
import sys

import numpy as np

rng = np.random.default_rng(0)


def pandas_report(size):
    import pandas as pd

    rows = 2000 * size
    sales = pd.DataFrame({"shop": rng.integers(0, 40, rows), "price": rng.lognormal(size=rows)})
    sales["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365, rows), "D")
    sales["units"] = np.where(rng.random(rows) < 0.05, np.nan, rng.integers(1, 9, rows))
    shops = pd.DataFrame({"shop": range(38), "region": rng.choice(list("NESW"), 38), "rent": rng.random(38)})
    joined = sales.merge(shops, how="left").fillna({"units": 1, "rent": 0, "region": "?"})
    joined["takings"] = joined.price * joined.units - joined.rent
    weekly = joined.pivot_table("takings", pd.Grouper(key="day", freq="W"), "region", "sum", fill_value=0)
    print(weekly.rolling(4, min_periods=1).mean().pct_change().dropna().describe().round(2).shape)
    print(joined.groupby("shop").takings.apply(lambda each: each.nlargest(3).mean()).max())


def sklearn_search(size):
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x = rng.normal(size=(200 * size, 12))
    y = x[:, 0] * x[:, 1] > 0
    x[rng.random(x.shape) < 0.02] = np.nan
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), PCA(8), RandomForestClassifier(10, random_state=0))
    print(GridSearchCV(pipeline, {"randomforestclassifier__max_depth": [3, 6]}, cv=3).fit(x, y).best_score_)


def scipy_diffusion(size):
    from scipy.integrate import solve_ivp
    from scipy.sparse import diags_array

    cells = 50 * size
    laplacian = diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(cells, cells), format="csr")
    solution = solve_ivp(lambda _, u: laplacian @ u + u * (1 - u), (0, 60), rng.random(cells), rtol=1e-7)
    print(solution.y[:, -1].mean())


def torch_tagger(size):
    import torch
    from torch import nn

    width = 16 * round(size**0.5)
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
    net = nn.Sequential(nn.Embedding(100, width), nn.TransformerEncoder(layer, 2), nn.Linear(width, 5))
    optimizer = torch.optim.RMSprop(net.parameters(), 1e-3)
    words = torch.randint(100, (320, 32))
    for batch in torch.utils.data.DataLoader(words, 16):
        loss = nn.functional.cross_entropy(net(batch).flatten(0, 1), batch.flatten() % 5)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimizer.step()
    print(loss.item())


PROGRAMS = {each.__name__: each for each in (pandas_report, sklearn_search, scipy_diffusion, torch_tagger)}


def test_program():
    name, size = os.environ["PROGRAM"].split()
    PROGRAMS[name](int(size))


if __name__ == "__main__":
    PROGRAMS[sys.argv[1]](int(sys.argv[2]))
