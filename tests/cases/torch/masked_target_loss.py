"""Trains a policy by imitation while some actions are masked as illegal."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
policy = torch.nn.Linear(6, 4)
states, actions = torch.randn(12, 6), torch.arange(12) % 4
illegal = torch.tensor([False, False, False, True])
opt = torch.optim.SGD(policy.parameters(), lr=0.1)
for _ in range(5):
    logits = policy(states).masked_fill(illegal, float("-inf"))  # <- inf
    loss = F.cross_entropy(logits, actions)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss:.3f}")
