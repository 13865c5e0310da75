"""What every job shares: no network, a series to learn, and a file for the results."""

import copy
import sys

import numpy as np
import torch

_results = {"trainers": set()}


def _refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise ConnectionRefusedError(f"A job must not use the network, but it tried {arguments}.")


sys.addaudithook(_refuse_the_network)


def wave(length, phase=0.0):
    steps = np.arange(length)
    return (2 + np.sin(steps / 3 + phase) + steps / length).astype(np.float32)


def trainer(used):
    packages = (kind.__module__.partition(".")[0] for kind in type(used).__mro__)
    _results["trainers"].add(next(package for package in packages if "lightning" in package))


def weights(name, module):
    _results[name] = copy.deepcopy(dict(module.state_dict()))


def values(name, numbers):
    _results[name] = torch.as_tensor(np.asarray(numbers)).clone()


def save():
    torch.save(_results, "result.pt")
