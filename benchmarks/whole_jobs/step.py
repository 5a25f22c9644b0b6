"""``python step.py JOB prepare FOLDER SCALE`` or ``python step.py JOB WAY FOLDER``: one process of a job."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    name, function, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    job = import_module(f"whole_jobs.{name}")
    if function == "prepare":
        folder.mkdir()
        job.prepare(folder, float(sys.argv[4]))
    else:
        result = getattr(job, function)(folder)
        print(json.dumps(result), time.perf_counter() - import_module("whole_jobs").marks[-1])
