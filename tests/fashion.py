"""Fashion-MNIST from Debian's package, as notebook cells."""

import gzip
from pathlib import Path

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def unpack(root):
    """For `torchvision.datasets.FashionMNIST(root)`."""
    raw = Path(root, "FashionMNIST", "raw")
    raw.mkdir(parents=True)
    for packed in FOLDER.glob("*.gz"):
        (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))


# Defines `Fashion(split, transform=None)`, where split is "train" or "t10k".
DATASET = f"""
import gzip
import numpy as np
import torch

class Fashion(torch.utils.data.Dataset):
    def __init__(self, split, transform=None):
        def read(kind, header):
            with gzip.open(f"{FOLDER}/{{split}}-{{kind}}-ubyte.gz") as file:
                return np.frombuffer(file.read(), np.uint8, offset=header).copy()
        self.images = read("images-idx3", 16).reshape(-1, 28, 28)
        self.labels = read("labels-idx1", 8)
        self.transform = transform
    def __len__(self):
        return len(self.labels)
    def __getitem__(self, index):
        image = self.images[index]
        image = self.transform(image) if self.transform else torch.from_numpy(image / np.float32(255))
        return image, int(self.labels[index])
"""
