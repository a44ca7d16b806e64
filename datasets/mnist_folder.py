"""Turns MNIST's IDX files into an image folder for `cnn train`, with a seeded fifth held out as `test`.

python datasets/mnist_folder.py t10k-images-idx3-ubyte.gz t10k-labels-idx1-ubyte.gz OUT
"""

import argparse
import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def read_idx(path: Path, axes: int) -> np.ndarray:
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    shape = [int.from_bytes(content[4 * axis : 4 * axis + 4]) for axis in range(1, axes + 1)]
    if content[:4] != bytes([0, 0, 8, axes]) or len(content) != 4 + 4 * axes + math.prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes with {axes} axes")
    return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape)


def write_folder(images: np.ndarray, labels: np.ndarray, out: Path) -> None:
    if len(images) != len(labels):
        raise ValueError(f"there are {len(images)} images, but {len(labels)} labels")
    out.mkdir(parents=True)
    is_held_out = np.random.default_rng(0).permutation(len(images)) < len(images) // 5
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = out / ("test" if is_held_out[index] else "train") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index:05}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "labels", "out"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    try:
        write_folder(read_idx(arguments.images, 3), read_idx(arguments.labels, 1), arguments.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))
