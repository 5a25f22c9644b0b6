"""At a tiny size, the ways of the benchmark's whole jobs agree. They share this process and its imports."""

import json
import shutil
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("name", ["epoch", "tokens", "search", "recommender", "convert"])
def test_the_ways_of_a_job_agree(name, tmp_path, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))  # an expert sets it
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    module = import_module(f"whole_jobs.{name}")
    module.prepare(tmp_path, 0.01)
    job, results = module.JOB, []
    for way in (job.usual, *job.experts, job.halfcat):
        if not way.needs or find_spec(way.needs):
            shutil.rmtree(tmp_path / import_module("whole_jobs").OUTPUT, ignore_errors=True)
            returned = json.dumps(way.function(tmp_path))
            results.append(job.written(tmp_path) if job.written else returned)
            assert job.agree(results[-1], results[0]), way.label
