from pathlib import Path

from docs import make_api


def test_the_api_page_is_what_the_docstrings_give():
    written = Path(make_api.__file__).with_name("api.md").read_text(encoding="utf-8")
    assert written == make_api.page(), "run python docs/make_api.py"
