"""docs/papers.md points only to tests and scripts that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "papers.md").read_text(encoding="utf-8")


def test_every_cited_test_and_script_exists():
    cited = re.findall(r"`(test_\w+\.py)::(\w+)`", PAGE)
    assert len(cited) > 30
    for file, name in cited:
        assert f"def {name}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")
    for script in re.findall(r"`(benchmarks/\w+\.py)`", PAGE):
        assert (ROOT / script).is_file()
