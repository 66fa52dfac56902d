import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_does_its_job_outside_the_checkout(tmp_path, python):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "installed", wheel).status == 0
    shutil.copy(ROOT / "examples/train.py", tmp_path)
    code = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); import nandebug.cli as cli; print(cli.__file__); cli.main()"
    )
    ran = python("-c", code, tmp_path / "installed", "run", "train.py")
    assert ran.out.startswith(str(tmp_path / "installed"))
    assert (ran.status, "Inf made by exp at train.py:7" in ran.err) == (1, True)
