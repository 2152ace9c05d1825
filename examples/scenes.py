"""Write labelled images for a detector: `python examples/scenes.py FOLDER`.

Each image shows a few pieces of clothing on a blotchy background. The pieces come from the packaged
sample of Fashion-MNIST (Zalando SE, MIT licence).
"""

import sys
from importlib import resources
from pathlib import Path

import cv2
import numpy as np

CLASSES = {"trouser": 1, "pullover": 2, "sneaker": 7, "bag": 8}
SIDE = 256


def scene(pieces, random):
    """Return an image and the lines of its label file."""
    background = random.uniform(0, 90, (4, 4, 3)).astype(np.float32)
    image = cv2.resize(background, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    taken = np.zeros((SIDE, SIDE), bool)
    lines = []
    for label in random.integers(len(pieces), size=6):
        size = int(random.integers(50, 110))
        piece = cv2.resize(random.choice(pieces[label]), (size, size))
        x, y, w, h = cv2.boundingRect(np.uint8(piece > 25))
        left, top = random.integers(SIDE - w), random.integers(SIDE - h)
        region = np.s_[top : top + h, left : left + w]
        if not taken[region].any():
            cover = piece[y : y + h, x : x + w, None] / 255
            image[region] += cover * (random.uniform(150, 255, 3) - image[region])
            taken[region] = True
            box = np.array([left + w / 2, top + h / 2, w, h]) / SIDE
            lines.append(f"{label} {' '.join(f'{value:.4f}' for value in box)}\n")
    return image.clip(0, 255).astype(np.uint8), lines


def main(folder, count=800):
    with np.load(resources.files("netwright") / "demo" / "fashion-sample-train.npz") as sample:
        images, labels = sample["pictures"], sample["labels"]
    pieces = [images[labels == n] for n in CLASSES.values()]
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in CLASSES))
    for number in range(count):
        image, lines = scene(pieces, random)
        cv2.imwrite(str(folder / f"{number:03}.jpg"), image)
        (folder / f"{number:03}.txt").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
