"""Trains a small model with DistributedDataParallel.

torchrun --nproc-per-node 4 ddp_training.py [STEPS [BACKEND]]

Nothing but the backend's name is specific to Trunkline, so `gloo` gives the same losses.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH_SIZE = 64
FEATURE_COUNT = 128
REPORT_INTERVAL = 10


def train(step_count: int) -> None:
    torch.manual_seed(0)
    true_weights = torch.randn(FEATURE_COUNT, 1)
    layers = nn.Sequential(nn.Linear(FEATURE_COUNT, 256), nn.ReLU(), nn.Linear(256, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(1, step_count + 1):
        inputs = torch.randn(BATCH_SIZE, FEATURE_COUNT)
        loss = nn.functional.mse_loss(model(inputs), inputs @ true_weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % REPORT_INTERVAL == 0:
            total_loss = loss.detach()
            dist.all_reduce(total_loss)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total_loss / dist.get_world_size():.4f}", flush=True)


if __name__ == "__main__":
    dist.init_process_group(sys.argv[2] if len(sys.argv) > 2 else "trunkline")
    train(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
    dist.destroy_process_group()
