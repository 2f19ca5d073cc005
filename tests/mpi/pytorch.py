"""Runs the manual's PyTorch script on two hosts. It is outside the suite, since torch is large.

With `torchrun` on the PATH, in a folder that every host sees, such as one under /tmp:

    .venv/bin/pytest tests/mpi/pytorch.py
"""

import contextlib

import pytest

from tests.mpi.network import Network
from tests.slurm.shell import examples

TRAIN = """
import os, torch
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
for _ in range(50):
    optimizer.zero_grad()
    # Each rank alone would learn 2 or 4.
    (model(torch.ones(1)) - 2 * (rank + 1)).square().backward()
    optimizer.step()
print(f"{os.uname().nodename} learnt {model.module.weight.item():.3f}")
torch.distributed.destroy_process_group()
"""


@pytest.mark.timeout(600)
def test_two_nodes_train_one_model(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "train.sh").write_text(examples("nodes.md", "PyTorch")[0])
    with contextlib.ExitStack() as stack:
        network = Network(tmp_path, stack, names_resolve=True)
        network.run("slacktide slurm-path; sbatch --wait -o out -e errors train.sh")
    lines = (tmp_path / "out").read_text().splitlines()
    assert sorted(line for line in lines if "learnt" in line) == [
        "n1 learnt 3.000",
        "n2 learnt 3.000",
    ]
