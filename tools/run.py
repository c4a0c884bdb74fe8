"""Run Python in the clone's own environment, `.venv`, making it first if need be.

python3 tools/run.py -m jaxseg.train --config basass.py
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"


def extras() -> str:
    """Beside an NVIDIA card, JAX gets CUDA. Without one it gets the GPU compiler alone, which the tests use."""
    card = shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    return f"test,lint,{'cuda' if card else 'compile'}"


def main() -> None:
    python, installed = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed.toml"
    chosen = extras()
    wanted = f"# {chosen}\n".encode() + (ROOT / "pyproject.toml").read_bytes()
    if not installed.exists() or installed.read_bytes() != wanted:
        print(f"Installing jaxseg into {ENVIRONMENT}", flush=True)
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
        if subprocess.call([python, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[{chosen}]"]):
            sys.exit("error: the installation failed; see pip's message above")
        installed.write_bytes(wanted)
    os.execv(python, [str(python), *sys.argv[1:]])


if __name__ == "__main__":
    main()
