"""Trains checkpointed residual blocks on raw pixel values with a memory-saving Swish that has its own backward."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x / (1 + torch.exp(-x))  # <- harmless

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        decay = torch.exp(-x)  # <- inf backward
        gate = 1 / (1 + decay)
        rest = decay * gate  # <- nan backward
        return grad * gate * (1 + x * rest)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(Swish.apply(self.up(x)))


torch.manual_seed(0)
pixels = torch.randint(0, 256, (48, 16)).float()
labels = (pixels[:, :8].sum(1) > pixels[:, 8:].sum(1)).long()
stem, blocks = nn.Linear(16, 12), nn.ModuleList([Block(12), Block(12)])
head = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 2))
opt = torch.optim.AdamW(nn.ModuleList([stem, blocks, head]).parameters(), lr=5e-3)
for step in range(6):
    hidden = stem(pixels)
    for block in blocks:
        hidden = checkpoint(block, hidden, use_reentrant=False)
    loss = F.cross_entropy(head(hidden), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
