"""The examples in the docs run."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "name", ["api", "masks", "caches", "training", "distributed", "diffusers", "drop-ins", "migration"]
)
def test_examples(name):
    page = (Path(__file__).parents[2] / "docs" / f"{name}.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
