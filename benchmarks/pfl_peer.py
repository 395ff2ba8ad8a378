"""FedAvg in pfl-research, on the cohort and the weights that our side saved."""

import atexit
import itertools
import os
import socket
import subprocess
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import CORES, ROOT, Figures, seconds

_LAYERS = {0: "Conv_0", 2: "Conv_1", 7: "Dense_0", 10: "head"}


class ChannelsLastFlatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class Network(nn.Sequential):
    """`user_models.PflCNN`, with the two methods that pfl asks for. Its batches are NHWC."""

    def __init__(self, saved: dict[str, Tensor], name: str) -> None:
        super().__init__(
            *(nn.Conv2d(3, 32, 3), nn.ReLU(True), nn.Conv2d(32, 64, 3)),
            *(nn.MaxPool2d(2), nn.ReLU(True), nn.Dropout(0), ChannelsLastFlatten()),
            *(nn.Linear(14 * 14 * 64, 128), nn.ReLU(True), nn.Dropout(0), nn.Linear(128, 10)),
        )
        for index, layer in _LAYERS.items():
            kernel, bias = (saved[f"{name}/params/{layer}/{leaf}"] for leaf in ("kernel", "bias"))
            weight = kernel.permute(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
            self[index].load_state_dict({"weight": weight, "bias": bias})
        self.to(memory_format=torch.channels_last)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.train()(x.permute(0, 3, 1, 2)), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        return {}

    def vector(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.parameters()])


def rounds(file: str, processes: int, rank: int = 0) -> Figures:
    """A first round without dropout is compared with ours. Other ranks never return."""
    torch.set_num_threads(CORES // processes)
    if processes > 1 and rank == 0:
        _start_other_ranks(file, processes)
    os.environ |= {"PFL_WORKER_RANK": str(rank), "PFL_PYTORCH_DEVICE": "cpu"}
    # pfl joins the other processes as it is imported.
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.model.pytorch import PyTorchModel

    saved = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    network, algorithm = Network(saved, "start"), FederatedAveraging()
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0))
    users = [Dataset(pair) for pair in zip(saved["x"], saved["y"], strict=True)]
    everyone = FederatedDataset(users.__getitem__, itertools.cycle(range(len(users))).__next__)
    backend, done = SimulatedBackend(everyone, everyone), itertools.count(1)
    local = NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.1, local_batch_size=10)

    def one_round() -> None:
        if processes > 1:
            torch.distributed.barrier()
        plan = NNAlgorithmParams(next(done), 10**9, len(users), val_cohort_size=0)
        algorithm.run(
            plan, backend, model, local, NNEvalHyperParams(None), send_metrics_to_platform=False
        )

    start, ours = network.vector(), Network(saved, "ours").vector()
    one_round()
    difference = float((network.vector() - ours).norm() / (ours - start).norm())
    network[5].p, network[9].p = 0.25, 0.5
    while rank:
        one_round()
    way = f"{processes} × {CORES // processes} threads"
    return {"difference": difference, "trials": {"round": {way: lambda: seconds(one_round)[0]}}}


def _start_other_ranks(file: str, processes: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        addresses = ",".join([f"127.0.0.1:{free.getsockname()[1]}"] * processes)
    loopback = socket.if_nameindex()[0][1]
    os.environ |= {"PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": loopback}
    for rank in range(1, processes):
        command = [sys.executable, "-m", __name__, file, str(processes), str(rank)]
        atexit.register(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL).kill)


if __name__ == "__main__":
    rounds(sys.argv[1], *map(int, sys.argv[2:]))
