"""Trains a WGAN on a ring of points with a hand-written gradient penalty and a narrow ReLU critic."""

import torch
from torch import nn


def gradient_penalty(critic, real, fake):
    mix = torch.rand(len(real), 1)
    between = (mix * real + (1 - mix) * fake).requires_grad_()
    (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    squared = (slopes**2).sum(dim=1)  # <- nan backward
    lengths = torch.sqrt(squared)  # <- inf backward
    return ((lengths - 1) ** 2).mean()


def sample_ring(count):
    angle = 2 * torch.pi * torch.rand(count)
    return 2 * torch.stack([angle.cos(), angle.sin()], dim=1) + 0.05 * torch.randn(count, 2)


torch.manual_seed(3)
generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 1))
opt_g = torch.optim.Adam(generator.parameters(), lr=5e-3, betas=(0.5, 0.9))
opt_c = torch.optim.Adam(critic.parameters(), lr=5e-3, betas=(0.5, 0.9))
for step in range(20):
    for _ in range(2):
        real, fake = sample_ring(32), generator(torch.randn(32, 4)).detach()
        critic_loss = critic(fake).mean() - critic(real).mean() + 10 * gradient_penalty(critic, real, fake)
        opt_c.zero_grad()
        critic_loss.backward()
        opt_c.step()
    generator_loss = -critic(generator(torch.randn(32, 4))).mean()
    opt_g.zero_grad()
    generator_loss.backward()
    opt_g.step()
    if step % 4 == 3:
        print(f"step {step} critic {critic_loss.item():.3f} generator {generator_loss.item():.3f}")
