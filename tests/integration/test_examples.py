import re

from support import ROOT, run_python


def test_digits_reaches_95_percent(tmp_path):
    printed = run_python(ROOT / "examples/digits.py", cwd=tmp_path).stdout
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", printed)[1]) >= 95
