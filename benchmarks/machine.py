"""The line that says where figures were measured."""

import platform
import re
from importlib.metadata import version
from pathlib import Path


def describe(*details, accelerator=None):
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = accelerator or (named[1] if named else platform.processor())
    software = f"Python {platform.python_version()}", f"torch {version('torch')}"
    return ", ".join([processor, *details, *software]) + "."
