"""The store that the manual shows, with only the required methods."""

import re
from pathlib import Path

_manual = (Path(__file__).parents[2] / "docs" / "custom-store.md").read_text("utf-8")
_blocks = re.findall(r"```python\n(.*?)```", _manual, re.DOTALL)
_namespace = {}
exec(next(block for block in _blocks if "class DictStore" in block), _namespace)

DictStore = _namespace["DictStore"]
