"""Time PyTorch training steps bare, under nandebug and under its peers, in turn. Usage: [DEVICE]"""

import sys
import warnings

import torch
import torch.nn.functional as F
from timing import best_of, inside, print_head
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import nandebug

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
SCALE = 1 if DEVICE == "cpu" else 8


def mlp():
    net, x = (
        nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)),
        torch.randn(64, 64),
    )
    return net, lambda: net(x).square().mean()


def convnet():
    layers = [
        nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.BatchNorm2d(o), nn.ReLU())
        for i, o in ((3, 32), (32, 32), (32, 64))
    ]
    net, x = nn.Sequential(*layers), torch.randn(8 * SCALE**2, 3, 32, 32)
    return net, lambda: net(x).square().mean()


def gpt2():
    sizes = {"n_layer": 4, "n_embd": 128 * SCALE, "n_head": 4, "vocab_size": 5000}
    net, x = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)), torch.randint(5000, (4 * SCALE, 128))
    return net, lambda: net(x, labels=x).loss


def masked_attention():
    net, x = nn.Linear(128, 384), torch.randn(16, 256, 128)
    mask = torch.full((256, 256), -torch.inf).triu(1)

    def loss():
        query, key, value = net(x).chunk(3, -1)
        return (F.softmax(query @ key.mT / 11 + mask, -1) @ value).square().mean()

    return net, loss


STEPS = {"Small MLP": mlp, "Convolutional network": convnet, "GPT-2, 4 layers": gpt2}
STEPS["Attention with a -Inf mask"] = masked_attention


def training_step(make):
    net, loss = make()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if DEVICE != "cpu":
            torch.accelerator.synchronize()

    return step


def in_blocks(context, step, count):
    return inside(context, lambda: [step() for _ in range(count)])


if __name__ == "__main__":
    import sherlorch

    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.set_num_threads(1)
    print_head("Step", "Bare", "`guard`", "`watch`", "`watch`, 10 steps a block", "`detect_anomaly`", "sherlorch")
    for title, make in STEPS.items():
        with torch.device(DEVICE):
            step = training_step(make)
        guarded = nandebug.guard(step)
        guarded()
        assert guarded.watching is None, guarded.watching
        ways = [step, guarded, inside(nandebug.watch, step), in_blocks(nandebug.watch, step, 10)]
        ways += [inside(torch.autograd.detect_anomaly, step), inside(sherlorch.trace, step)]
        bare, *others = best_of(ways, rounds=100 if make is mlp else 12)
        others[2] /= 10
        print(f"| {title} | {bare * 1e3:.3g} ms | {' | '.join(f'{each / bare:.2f}×' for each in others)} |")
