"""Fits a Gaussian mixture density network to assays with missing results, with one of its components disabled."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, MixtureSameFamily, Normal


class MixtureHead(nn.Module):
    def __init__(self, features, assays, enabled):
        super().__init__()
        self.shape = (assays, len(enabled), 3)
        self.net = nn.Sequential(nn.Linear(features, 24), nn.Tanh(), nn.Linear(24, assays * len(enabled) * 3))
        self.register_buffer("enabled", torch.tensor(enabled))

    def forward(self, x):
        logits, means, log_scales = self.net(x).unflatten(-1, self.shape).unbind(-1)
        logits = logits + self.enabled.float().log()  # <- harmless
        return MixtureSameFamily(Categorical(logits=logits), Normal(means, log_scales.exp()))


torch.manual_seed(0)
rng = np.random.default_rng(0)
descriptors = rng.normal(size=(96, 5))
results = descriptors @ rng.normal(size=(5, 3)) / 2 + rng.choice([-0.5, 0.5], size=(96, 3))
results[rng.random(results.shape) < 0.3] = np.nan  # <- harmless
x, y = torch.from_numpy(descriptors).float(), torch.from_numpy(results).float()

model = MixtureHead(features=5, assays=3, enabled=[True, True, False])
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for epoch in range(8):
    for inputs, targets in zip(x[:72].split(24), y[:72].split(24)):
        measured = ~targets.isnan()
        predictive = model(inputs)
        log_likelihood = predictive.log_prob(targets.nan_to_num())[measured].mean()
        loss = -log_likelihood - 0.01 * predictive.mixture_distribution.entropy().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
print(f"loss {loss.item():.4f}")

with torch.no_grad():
    errors = (model(x[72:]).mean - y[72:]).abs()
print("error per assay", errors.nanmean(dim=0).numpy().round(3))
