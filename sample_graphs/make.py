"""Records each sample again, with its script named by a relative path."""

import runpy
import sys
from contextlib import chdir
from pathlib import Path

with chdir(Path(__file__).parent):
    for script in sorted(set(Path().glob("*.py")) - {Path("make.py")}):
        sys.argv[1:] = [str(script.with_suffix(".nangraph"))]
        runpy.run_path(script.name)
