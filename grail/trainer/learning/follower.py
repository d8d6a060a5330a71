"""A rank that `grail train` started. It holds no wallet, and ends with its parent."""

import sys

import torch

from grail.model.device import Placement
from grail.runtime.process import end_with_parent
from grail.trainer.learning.launch import joined

if __name__ == "__main__":
    end_with_parent()
    address, device, dtype, threads = sys.argv[1:]
    placement = Placement(torch.device(device), getattr(torch, dtype.split(".")[1]), int(threads))
    placement.apply()
    with joined(placement, address) as ranks:
        ranks.follow()
