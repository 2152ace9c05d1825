"""What `netwright predict` does for a Darknet detector, as a user writes it with OpenCV 4.

    python opencv_predict.py NET.cfg NET.weights IMAGE

It prints the boxes, and draws them on a copy of the image in the working folder.
"""

import sys

import cv2

SIZE = 320, 320
SCORE_THRESHOLD, IOU_THRESHOLD = 0.25, 0.45
GREEN = 0, 255, 0


def main(config: str, weights: str, file: str) -> None:
    detector = cv2.dnn.DetectionModel(cv2.dnn.readNetFromDarknet(config, weights))
    detector.setInputParams(1 / 255, SIZE, swapRB=True)
    image = cv2.imread(file)
    found = detector.detect(image, SCORE_THRESHOLD, IOU_THRESHOLD)
    for label, score, box in zip(*found, strict=True):
        print(f"{score:.2%}", label, *box)
        cv2.rectangle(image, box, GREEN, 2)
        cv2.putText(image, f"{label} {score:.0%}", box[:2], cv2.FONT_HERSHEY_SIMPLEX, 0.6, GREEN)
    cv2.imwrite("boxes.jpg", image)


if __name__ == "__main__":
    main(*sys.argv[1:])
