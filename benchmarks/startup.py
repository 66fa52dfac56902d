"""How long the command takes to answer, against `python -c "import numpy"`. Prints a Markdown table."""

import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 15
SAMPLE = str(Path(__file__).parents[1] / "sample_graphs" / "softmax_overflow.nangraph")
COMMANDS = {
    'python -c "import numpy"': ["-c", "import numpy"],
    'python -c "import nandebug"': ["-c", "import nandebug"],
    "nandebug --help": ["-m", "nandebug", "--help"],
    "nandebug check SAMPLE": ["-m", "nandebug", "check", SAMPLE],
    "nandebug debugprint SAMPLE": ["-m", "nandebug", "debugprint", SAMPLE],
}


def seconds(words):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if done.stderr:
        sys.exit(done.stderr)
    return elapsed


def main():
    rounds = [[seconds(words) for words in COMMANDS.values()] for _ in range(ROUNDS)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    print("| Command | Time | Over importing NumPy |\n| --- | --- | --- |")
    for name, elapsed in zip(COMMANDS, best, strict=True):
        print(f"| `{name}` | {elapsed * 1000:.0f} ms | {elapsed / best[0]:.2f}× |")


if __name__ == "__main__":
    main()
