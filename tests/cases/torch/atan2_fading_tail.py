"""Computes the gradient norm of a phase loss for a learnable filter bank on a decaying tone."""

import torch
from torch import nn


class FilterBank(nn.Module):
    def __init__(self, size=16, bands=6):
        super().__init__()
        angles = torch.arange(1, bands + 1)[:, None] * torch.arange(size) * (2 * torch.pi / size)
        self.kernels = nn.Parameter(torch.cat([angles.cos(), -angles.sin()]))
        self.size = size

    def forward(self, signal):
        frames = signal.unfold(0, self.size, self.size // 2)
        spectrum = frames @ self.kernels.T  # <- nan backward
        real, imag = spectrum.chunk(2, dim=-1)
        return torch.atan2(imag, real)  # <- inf backward


def plucked_note(samples=640):
    time = torch.arange(samples, dtype=torch.float32)
    return torch.exp(-0.08 * time) * (torch.sin(0.9 * time) + 0.1 * torch.randn(samples))


torch.manual_seed(0)
bank = FilterBank()
phase = bank(plucked_note())
target = torch.rand_like(phase) * 2 * torch.pi
loss = (1 - torch.cos(phase - target)).mean()
loss.backward()
print("gradient norm", bank.kernels.grad.norm().item())
