import re
from pathlib import Path


def test_the_readmes_loop_runs_in_ten_lines():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    names = {}
    exec(code, names)
    assert len(code.splitlines()) == 10
    assert "hidden_2" not in names["editor"].layers
    assert names["editor"].history["accuracy"][9] > 0.9
