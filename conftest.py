import os

# Calls wait for the compiler, here and in the tests' child processes, so that they reach the kernels.
os.environ["HALFCAT_WAIT"] = "1"

import numpy as np
import pytest
import torch

import halfcat as hc


@pytest.fixture(autouse=True)
def doctest_names(doctest_namespace):
    doctest_namespace.update(np=np, torch=torch, hc=hc)
