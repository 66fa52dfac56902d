"""Runs one epoch of clipped policy-gradient updates with illegal actions masked out."""

import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, obs, legal, actions):
        logits = self.net(obs).masked_fill(~legal, float("-inf"))  # <- harmless
        return logits.log_softmax(-1).gather(1, actions[:, None]).squeeze(1)


def normalise(advantages):
    centred = advantages - advantages.mean()
    spread = advantages.std()  # <- nan
    return centred / (spread + 1e-8)


torch.manual_seed(0)
steps = 65
obs, advantages = torch.randn(steps, 6), torch.randn(steps)
actions = torch.randint(0, 4, (steps,))
legal = torch.rand(steps, 4) > 0.3
legal[torch.arange(steps), actions] = True
policy = Policy()
opt = torch.optim.Adam(policy.parameters(), lr=3e-3)
with torch.no_grad():
    old_logp = policy(obs, legal, actions)
for idx in torch.randperm(steps).split(16):
    adv = normalise(advantages[idx])
    ratio = (policy(obs[idx], legal[idx], actions[idx]) - old_logp[idx]).exp()
    loss = -torch.min(ratio * adv, ratio.clamp(0.8, 1.2) * adv).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("parameter norm", nn.utils.parameters_to_vector(policy.parameters()).norm().item())
