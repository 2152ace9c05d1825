"""The program that imports netwright keeps its own settings of OpenCV and Pillow."""

import subprocess
import sys

import numpy as np
from helpers import save_image

HOST = """
import cv2
from PIL import Image

vars(cv2.utils).pop("logging", None)  # as in OpenCV 4.10 to 4.12
cv2.setNumThreads(3)
before = cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS

from netwright.data.loader import Loader
from netwright.data.datasets.sources import open_dataset
from netwright.spec.data_source import DataSource

feed = DataSource(source="photos", shape=(3, 8, 8), batch=2, augment={"mixup": True})
assert Loader(open_dataset(feed), feed, 0, training=True).take(0).values.shape == (2, 3, 8, 8)
assert (cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS) == before
"""


def test_loading_images_changes_no_setting_and_needs_no_logging_module():
    save_image("photos/cat/1.png", np.zeros((8, 8, 3)))
    subprocess.run([sys.executable, "-c", HOST], check=True)
