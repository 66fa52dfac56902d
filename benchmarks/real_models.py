"""Pretrained models, loaded by name: no alarm when healthy, and a planted fault found with its module path.

Needs transformers and timm, and downloads the two models.
"""

import sys

import timm
import torch
import torch.nn.functional as F
from transformers import AutoModelForSeq2SeqLM

import nandebug


def t5():
    net, tokens = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), torch.randint(5, 3000, (2, 12))
    return net, lambda: net(input_ids=tokens, labels=tokens).loss, "decoder.block.2.layer.0.SelfAttention.q"


def resnet():
    net, images = timm.create_model("resnet18.a1_in1k", pretrained=True), torch.randn(4, 3, 64, 64)
    return net, lambda: F.cross_entropy(net(images.to(net.fc.weight.dtype)), torch.arange(4)), "layer2.1.conv1"


def report_on(step):
    with nandebug.watch(action="warn") as watched:
        step()
    return watched.report.to_dict()


def check(load):
    torch.manual_seed(0)
    net, loss, victim = load()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-5)

    def train():
        for _ in range(2):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    net.train()
    verdicts = [report_on(train)["verdict"]]
    net.half().eval()
    verdicts.append(report_on(lambda: loss().item())["verdict"])
    weight = net.get_submodule(victim).weight.data
    weight.copy_(weight.sign() * 6e4)
    found = report_on(lambda: loss().item())["findings"][0]
    module = (found["inf"] or found["nan"])["module"]
    print(f"{load.__name__}: training {verdicts[0]}, float16 {verdicts[1]}, fault in {victim} found in {module}")
    return verdicts == ["clean", "clean"] and module == victim


if __name__ == "__main__":
    results = [check(t5), check(resnet)]
    sys.exit(not all(results))
