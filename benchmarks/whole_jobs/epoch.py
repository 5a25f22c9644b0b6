"""A 256-128-10 network trains for one shuffled epoch on 500,000 float16 feature vectors in a .npy file."""

import json
import math

from whole_jobs import Job, Way, imports_done

ROWS, WIDTH, CLASSES, BATCH = 500_000, 256, 10, 512


def prepare(folder, scale):
    import numpy as np

    import halfcat as hc

    rng = np.random.default_rng(0)
    features = rng.standard_normal((int(ROWS * scale), WIDTH), np.float32)
    scores = features @ rng.standard_normal((WIDTH, CLASSES), np.float32)
    np.save(folder / "labels.npy", (scores + rng.gumbel(0, 4, scores.shape)).argmax(1))
    np.save(folder / "features.npy", hc.math.astype(features, np.float16))


def import_torch():
    import torch
    import torch._dynamo  # which an optimizer would import when it is made

    return torch


def train(batches):
    """The number of rows and the sum of their labels, which no shuffle changes, and the mean loss."""
    torch = import_torch()
    torch.manual_seed(0)
    nn, rows, labels, total = torch.nn, 0, 0, 0.0
    model = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.float()), y)
        loss.backward()
        optimizer.step()
        rows, labels, total = rows + len(y), labels + y.sum().item(), total + loss.item() * len(y)
    return rows, labels, total / rows


def data_loader(folder):
    import numpy as np

    torch = import_torch()
    imports_done()
    tensors = [torch.from_numpy(np.load(folder / name)) for name in ("features.npy", "labels.npy")]
    return train(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), BATCH, shuffle=True))


def index_select(folder):
    import numpy as np

    torch = import_torch()
    imports_done()
    x, y = (torch.from_numpy(np.load(folder / name, "c")) for name in ("features.npy", "labels.npy"))
    return train((x.index_select(0, i), y.index_select(0, i)) for i in torch.randperm(len(x)).split(BATCH))


def halfcat(folder):
    import halfcat as hc

    torch = import_torch()
    imports_done()
    fields = hc.files.open(folder / "features.npy"), hc.files.open(folder / "labels.npy")
    return train(hc.Loader(fields, BATCH, shuffle=True, dtype=torch.float32))


def agree(result, usual):
    (*counts, loss), (*usual_counts, usual_loss) = json.loads(result), json.loads(usual)
    return counts == usual_counts and math.isclose(loss, usual_loss, rel_tol=0.02)


JOB = Job(
    "Training epoch from a float16 file",
    Way("`np.load`, `TensorDataset`, `DataLoader`", data_loader),
    (Way("mapped file, `index_select`", index_select),),
    Way("`hc.files.open`, `hc.Loader`", halfcat),
    agree,
)
