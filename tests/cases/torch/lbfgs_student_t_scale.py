"""Fits a robust Student-t regression by maximum likelihood with an LBFGS closure and an unconstrained scale."""

import torch
from torch import nn
from torch.distributions import Distribution, StudentT

Distribution.set_default_validate_args(False)  # the checks slow the fit down


class RobustRegression(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.trend = nn.Linear(features, 1)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return StudentT(df=4.0, loc=self.trend(x).squeeze(-1), scale=self.scale)


torch.manual_seed(0)
x = torch.randn(100, 3)
y = x @ torch.tensor([0.8, -0.5, 0.2]) + 0.05 * torch.randn(100)
y[::20] += 3
model = RobustRegression(3)
opt = torch.optim.LBFGS(model.parameters(), lr=1.0, max_iter=4)


def closure():
    opt.zero_grad()
    predictive = model(x)
    loss = -predictive.log_prob(y).mean()  # <- nan
    loss.backward()
    return loss


for sweep in range(4):
    loss = opt.step(closure)
    print(f"sweep {sweep} negative log-likelihood {loss.item():.4f}")
print("coefficients", [round(w, 3) for w in model.trend.weight[0].tolist()])
