"""Trains a VAE on standardised meter readings and scores a new batch in which one row is in the wrong unit."""

import torch
from torch import nn


class VAE(nn.Module):
    def __init__(self, features, latent):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, 24), nn.ReLU(), nn.Linear(24, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 24), nn.ReLU(), nn.Linear(24, features))

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=-1)
        std = torch.exp(0.5 * logvar)  # <- inf
        z = mu + std * torch.randn_like(std)
        return self.decoder(z), mu, logvar  # <- nan


torch.manual_seed(0)
readings = 20 + torch.randn(144, 3) @ torch.randn(3, 10)
history, today = readings[:128], readings[128:].clone()
today[11] *= 1000  # this meter reports watts, the others kilowatts
mean, spread = history.mean(0), history.std(0)

vae = VAE(features=10, latent=6)
opt = torch.optim.Adam(vae.parameters(), lr=3e-3)
for epoch in range(5):
    for batch in ((history - mean) / spread).split(32):
        rebuilt, mu, logvar = vae(batch)
        kl = -0.5 * (1 + logvar - mu.pow(2) - logvar.exp()).sum(-1)
        loss = ((rebuilt - batch).pow(2).sum(-1) + kl).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(f"epoch {epoch} negative elbo {loss.item():.3f}")

vae.eval()
with torch.inference_mode():
    inputs = (today - mean) / spread
    scores = (vae(inputs)[0] - inputs).abs().mean(-1)
print(f"mean anomaly score {scores.mean().item():.3f}")
