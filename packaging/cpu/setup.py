"""RECEXPORT_STACK names the torch release to match. FBGEMM and TorchRec work only with their own."""

import os

from setuptools import setup

FBGEMM_FOR_TORCH = {"2.14": "1.9", "2.13": "1.8", "2.11": "1.6"}

torch = os.environ.get("RECEXPORT_STACK", "2.14")
if torch not in FBGEMM_FOR_TORCH:
    raise SystemExit(f"RECEXPORT_STACK is {torch!r}: choose one of {', '.join(FBGEMM_FOR_TORCH)}")
fbgemm = FBGEMM_FOR_TORCH[torch]

needs = [f"fbgemm-gpu-cpu=={fbgemm}.*", f"torchrec=={fbgemm}.*", f"torch=={torch}.*"]
setup(version=f"{fbgemm}.0+cpu", install_requires=needs)
