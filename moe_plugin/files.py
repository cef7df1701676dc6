"""Writing a file that another process may be reading."""

import json
import os
from pathlib import Path
from typing import Any


def write_json(path: Path, content: Any) -> Path:
    """A reader sees the old file or the new one, never a part. Missing folders are made."""
    text = json.dumps(content, indent=1) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks in different containers may share a folder and have the same process id.
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        with partial.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
