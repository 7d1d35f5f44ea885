"""Import each case that `mmseg_cases.py` made, and compare its predictions with mmsegmentation's.

python benchmarks/mmseg_compare.py FOLDER...
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import anysize

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mmseg_outputs import agreement


def main(*folders: str) -> None:
    print(f"{'case':70}{'view':19}{'difference':>10}{'equal %':>9}{'largest class %':>17}")
    for checkpoint in sorted(path for folder in folders for path in Path(folder).glob("*/checkpoint.pth")):
        with tempfile.TemporaryDirectory() as scratch:
            model = anysize.convert(checkpoint, out=Path(scratch, "model"))
        for view, (difference, equal) in agreement(model, checkpoint.parent).items():
            mask = np.load(checkpoint.with_name(f"{view}.npz"))["mask"]
            largest = np.bincount(mask.ravel()).max() / mask.size
            print(f"{checkpoint.parent.name:70}{view:19}{difference:10.1e}{100 * equal:9.3f}{100 * largest:17.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
