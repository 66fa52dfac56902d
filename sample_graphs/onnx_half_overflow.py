"""A float16 attention model whose scores overflow on a GPU. onnxruntime's CPU provider gives finite numbers."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
attention (float16[tokens, 2] query, float16[tokens, 2] key) => (float16[tokens, tokens] weights) {
    ["/attention/Transpose"] turned = Transpose(key)
    ["/attention/MatMul"] scores = MatMul(query, turned)
    ["/attention/Softmax"] weights = Softmax(scores)
}
"""
query = np.array([[0.5, -1.0], [310.0, 2.0], [1.5, 0.25]], np.float16)
key = np.array([[1.0, 0.5], [-2.0, 1.0], [280.0, 3.0]], np.float16)

saved = Path(sys.argv[1]).absolute()
with tempfile.TemporaryDirectory() as folder:
    onnx.save(onnx.parser.parse_model(MODEL), Path(folder, "attention.onnx"))
    np.savez(Path(folder, "inputs.npz"), query=query, key=key)
    command = ["nandebug", "run", "attention.onnx", "--inputs", "inputs.npz", "--save", saved]
    ran = subprocess.run([sys.executable, "-m", *command], cwd=folder, check=False)

assert ran.returncode == 1, "the model should be found spoiled"
