import re
from pathlib import Path


def test_the_library_example_prints_what_the_page_says(capsys):
    page = (Path(__file__).parents[2] / "docs/reference/python-api.md").read_text(encoding="utf-8")
    [(code, output)] = re.findall(r"```python\n([^`]*)```\s*```text\n(.*?)```", page, re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out == output
