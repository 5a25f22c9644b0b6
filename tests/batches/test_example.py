import re
from pathlib import Path

from support import run_python

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_from_numpy.py"


def test_the_training_example_learns():
    printed = run_python(f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')")
    assert float(re.findall(r"accuracy (\S+)", printed)[-1]) > 0.9
