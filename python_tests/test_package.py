"""The version of the package, and its API reference."""

import runpy
import tomllib
from pathlib import Path

import hyperrec_kernels as hk

ROOT = Path(__file__).parents[1]


def test_the_version_matches_the_metadata_and_the_changelog():
    assert (
        hk.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )
    assert f"\n## {hk.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/build_api.py"))["render_page"]()
    assert "### `hk.fit`" in page
    assert (ROOT / "docs/api.md").read_text("utf-8") == page, "run `python docs/build_api.py`"
