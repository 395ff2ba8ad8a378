"""FedAvg of a head on timm's ResNet-18, as a PyTorch script that caches the features by hand.

Its arguments are the data, the clients' splits, the weights and the number of rounds. Like ours, it
scores every client and the source's test set after each round, and prints the last such accuracy.
"""

import sys
from types import ModuleType

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

# timm imports torchvision, whose operators it never uses. They do not load beside a CPU-only torch.
sys.modules["torchvision._meta_registrations"] = ModuleType("unused")


@torch.no_grad()
def features(pixels: Tensor, weights: str) -> Tensor:
    import timm

    body, stored = timm.create_model("resnet18", in_chans=1, num_classes=0), load_file(weights)
    stored["conv1.weight"] = stored["conv1.weight"].sum(1, keepdim=True)
    body.load_state_dict({name: one for name, one in stored.items() if not name.startswith("fc.")})
    body.eval().to(memory_format=torch.channels_last)
    return torch.cat([body((batch[:, None] / 255 - 0.449) / 0.226) for batch in pixels.split(64)])


def study(data_file: str, splits_file: str, weights: str, rounds: int) -> float:
    data, splits = (
        {name: torch.from_numpy(array) for name, array in np.load(file).items()}
        for file in (data_file, splits_file)
    )
    x = features(torch.cat([data["x"], data["x_test"]]), weights)
    y = torch.cat([data["y"], data["y_test"]]).long()
    clients = [rows for name, rows in splits.items() if name.startswith("train")]
    scored = [rows for name, rows in splits.items() if not name.startswith("train")]
    shares = torch.tensor([float(len(rows)) for rows in clients]) / sum(map(len, clients))
    head = torch.zeros(int(y.max()) + 1, x.shape[1] + 1)
    x = functional.pad(x, (0, 1), value=1)

    def trained(rows: Tensor) -> Tensor:
        own = head.clone().requires_grad_()
        adam = torch.optim.Adam([own], 1e-3, fused=True)
        for batch in rows[torch.randperm(len(rows))].split(32):
            [own.grad] = torch.autograd.grad(
                functional.cross_entropy(x[batch] @ own.T, y[batch]), own
            )
            adam.step()
        return own.detach()

    for _ in range(rounds):
        head = torch.tensordot(shares, torch.stack([trained(rows) for rows in clients]), 1)
        right = ((x @ head.T).argmax(1) == y).float()
        accuracies = [float(right[rows].mean()) for rows in (*scored, slice(len(data["x"]), None))]
    return accuracies[-1]


if __name__ == "__main__":
    print(study(*sys.argv[1:4], int(sys.argv[4])))
