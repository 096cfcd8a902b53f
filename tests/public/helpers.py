import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*args, cwd=ROOT, env=None, timeout=600, prefix=()):
    """Run Python on this checkout, without the interpreter setting that the tests themselves use."""
    # Nor torch's ptxas, which Inductor names in this process once an earlier test has compiled for a card.
    dropped = ("TRITON_INTERPRET", "TRITON_PTXAS_PATH")
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = inherited | {"PYTHONPATH": path} | (env or {})
    command = [*prefix, sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
