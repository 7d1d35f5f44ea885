"""Only benchmarks/mask2former_contestants.py imports this. It can pass a torch.device instead."""

import torch

Team = torch.device
