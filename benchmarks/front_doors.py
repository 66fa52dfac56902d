"""Time each way of using nandebug on small and large ordinary programs. The commands include starting Python."""

import contextlib
import io
import os
import subprocess
import sys
from functools import partial

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import programs
from timing import best_of, best_times, print_head

import nandebug


def python(*words, **variables):
    subprocess.run([sys.executable, *words], env=os.environ | variables, check=True, capture_output=True)


print_head("Program", "Size", "Bare", "`watch`", "`record`", "`python`", "`run`", "`pytest`", "`pytest --nandebug`")
for name, program in programs.PROGRAMS.items():
    for size in (1, 100):
        with contextlib.redirect_stdout(io.StringIO()):
            contexts = [contextlib.nullcontext, nandebug.watch, nandebug.record]
            bare, watched, recorded = best_times(partial(program, size), contexts, 3)
        script = programs.__file__, name, str(size)
        test = partial(python, "-m", "pytest", programs.__file__, PROGRAM=f"{name} {size}")
        ways = [partial(python, *script), partial(python, "-m", "nandebug", "run", *script), test]
        plain, run, tested, checked = best_of([*ways, partial(test, "--nandebug")], 2)
        cells = [f"{bare * 1e3:.0f} ms", f"{watched / bare:.1f}×", f"{recorded / bare:.1f}×", f"{plain:.1f} s"]
        cells += [f"{run / plain:.1f}×", f"{tested:.1f} s", f"{checked / tested:.1f}×"]
        print(f"| {name} | {size} | {' | '.join(cells)} |", flush=True)
