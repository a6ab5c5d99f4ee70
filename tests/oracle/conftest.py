import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests" / "python"), str(ROOT / "bench")]

# The models are tiny, and PyTorch's rounding depends on its thread count.
torch.set_num_threads(1)
