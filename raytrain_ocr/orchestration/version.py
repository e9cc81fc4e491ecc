"""Identifies the code that is running."""

import hashlib
import subprocess
from importlib.metadata import version
from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def code_version() -> dict[str, str]:
    """Returns a digest of this package's source, and PyTorch's version. All nodes must match."""
    digest = hashlib.sha256()
    for file in sorted(PACKAGE.rglob("*.py")):
        digest.update(file.read_bytes())
    return {"source": digest.hexdigest()[:12], "torch": version("torch").split("+")[0]}


def git_commit() -> str | None:
    """Returns the commit of this package's own checkout, or None if it is not run from one.

    A repository that only contains the virtual environment does not count.
    """
    if not (PACKAGE.parent / ".git").exists():
        return None
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=PACKAGE, capture_output=True)
    except FileNotFoundError:
        return None
    return found.stdout.decode().strip() if found.returncode == 0 else None
