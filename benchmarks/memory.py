"""Peak memory of a short and a long run, bare and under one `watch` block. Each is a process of its own."""

import contextlib
import resource
import subprocess
import sys

from timing import print_head

RUNS = {  # the step, and how many of it make the short run
    "NumPy MLP, 32 × 32": ("overhead", "mlp(32, 1)", 1000),
    "NumPy attention with a -Inf mask, 256 tokens": ("overhead", "attention(256, 1)", 300),
    "torch MLP": ("torch_overhead", "training_step(mlp)", 200),
    "torch attention with a -Inf mask": ("torch_overhead", "training_step(masked_attention)", 20),
    "torch GPT-2, 4 layers": ("torch_overhead", "training_step(gpt2)", 10),
}


def peak(title, times, watched):
    module, make, count = RUNS[title]
    del sys.argv[1:]
    step = eval(make, vars(__import__(module)))
    import nandebug

    with nandebug.watch() if watched else contextlib.nullcontext():
        for _ in range(count * times):
            step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__" and len(sys.argv) > 1:
    print(peak(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"))
elif __name__ == "__main__":
    print_head("Step", "Bare, long run", "`watch`", "`watch`, ten times the steps")
    for title in RUNS:
        words = [[sys.executable, __file__, title, str(n), str(on)] for n, on in ((10, False), (1, True), (10, True))]
        peaks = [subprocess.run(each, capture_output=True, text=True, check=True).stdout.strip() for each in words]
        print(f"| {title} | {' | '.join(f'{each} MiB' for each in peaks)} |", flush=True)
