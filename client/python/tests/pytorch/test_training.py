import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import EXAMPLE_DIRECTORY, WAIT_TIMEOUT, wait_until
from hosts import Ranks, context
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

STEP_COUNT = 12
# The first optimizer imports much of torch, which every forked rank would repeat.
torch.optim.SGD([torch.zeros(1)])


def apply_fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in [model[0], model[2], model]:
        fully_shard(layer, mesh=mesh)
    return model


def train(rank, wrap=DistributedDataParallel, before_step=lambda step: None, worker_count=0):
    """Returns this rank's loss at each step."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    torch.manual_seed(1 + rank)
    dataset = TensorDataset(torch.randn(STEP_COUNT // 2 * 16, 64))
    loader = DataLoader(dataset, batch_size=16, num_workers=worker_count)
    losses = []
    # Each epoch forks new workers.
    for (inputs,) in (batch for _ in range(2) for batch in loader):
        before_step(len(losses))
        loss = nn.functional.mse_loss(model(inputs), inputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_through_fault(start_ranks, hosts, inject_fault, repair=lambda: None):
    """Injects the fault in the middle of training, and repairs it once ranks are waiting."""
    barrier = context.Barrier(len(hosts) + 1, timeout=WAIT_TIMEOUT)

    def pause(step):
        if step == STEP_COUNT // 2:
            barrier.wait()
            barrier.wait()

    ranks = start_ranks(hosts, lambda rank: train(rank, before_step=pause))
    barrier.wait()
    inject_fault(ranks)
    barrier.wait()
    repair()
    return ranks.collect_results()


@pytest.mark.parametrize("wrap", [DistributedDataParallel, apply_fsdp])
@pytest.mark.parametrize("hosts", [[0, 0], [0, 0, 1, 1]])
def test_losses_equal_those_of_gloo(run_ranks, wrap, hosts):
    expected = run_ranks(hosts, lambda rank: train(rank, wrap), "gloo")
    losses = run_ranks(hosts, lambda rank: train(rank, wrap))
    assert losses[0][-1] < losses[0][0]
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)


def test_forked_data_loader_workers_do_no_harm(run_ranks):
    assert run_ranks([0, 1], lambda rank: train(rank, worker_count=2)) == run_ranks([0, 1], train)


def test_training_survives_a_kill_of_a_service(services, start_ranks, run_ranks):
    def restart():
        time.sleep(0.5)
        services[1].start()

    losses = train_through_fault(start_ranks, [0, 1], lambda _: services[1].kill(), restart)
    assert losses == run_ranks([0, 1], train)


def test_training_survives_a_link_drop(network, start_ranks, run_ranks):
    def restore_link():
        # The services replace a connection after 4 s of silence.
        time.sleep(6)
        network.run_ip(0, "link set eth0 up")

    def drop_link(_):
        network.run_ip(0, "link set eth0 down")

    losses = train_through_fault(start_ranks, [0, 1], drop_link, restore_link)
    assert losses == run_ranks([0, 1], train)


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("killed_rank", [0, 2])
def test_killed_rank_is_named_on_every_other_rank(
    network, start_ranks, tmp_path, killed_rank, is_private
):
    def run(rank):
        def kill(step):
            if (rank, step) == (killed_rank, 3):
                os.kill(os.getpid(), signal.SIGKILL)

        with pytest.raises(RuntimeError, match=f"rank {killed_rank} has died"):
            train(rank, before_step=kill)
        return "failed"

    hosts = [0, 0, 1]
    ranks = (
        Ranks(network, [tmp_path / "none"] * 2, hosts, run)
        if is_private
        else start_ranks(hosts, run)
    )
    assert ranks.collect_results() == [
        None if rank == killed_rank else "failed" for rank in range(3)
    ]


def test_error_in_a_subgroup_names_the_global_rank(run_ranks):
    def run(rank):
        group = dist.new_group([1, 2])
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            with pytest.raises(RuntimeError, match=r"rank 2 \(rank 1 of its subgroup\) has died"):
                dist.barrier(group)

    run_ranks([0, 0, 0], run)


def list_children(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


def test_private_services_span_nodes_restart_and_end(
    network, run_ranks, tmp_path, monkeypatch, capfd
):
    expected = run_ranks([0, 1], train)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def kill_service(ranks):
        (supervisor,) = list_children(ranks.processes[1].pid)
        (service,) = list_children(supervisor)
        os.kill(service, signal.SIGKILL)

    def start_ranks(hosts, function):
        return Ranks(network, [tmp_path / "none"] * 2, hosts, function)

    assert train_through_fault(start_ranks, [0, 1], kill_service) == expected
    wait_until(lambda: not list(tmp_path.iterdir()))
    messages = capfd.readouterr().err
    assert "starting a private service on each of 2 nodes" in messages
    assert "restarting the private service" in messages


def test_torchrun_trains_the_example_with_no_set_up(network, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", EXAMPLE_DIRECTORY / "ddp_training.py", "20"]
    environment = {**os.environ, "TRUNKLINE_SOCKET": str(tmp_path / "none")}
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=3 * WAIT_TIMEOUT
    )
    assert result.returncode == 0, result.stderr
    assert "starting a private service on this node" in result.stderr
    first_loss, last_loss = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last_loss < first_loss


def test_key_of_private_services_is_removed_from_the_store(network, tmp_path):
    def read_plan(rank):
        dist.barrier()
        return dist.group.WORLD.get_group_store().get("trunkline/0/1/plan")

    plans = Ranks(network, [tmp_path / "none"] * 2, [0, 1], read_plan).collect_results()
    assert plans == [b"{}", b"{}"]
