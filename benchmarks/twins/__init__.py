"""The nets of `nets/`, as a user writes them in `torch.nn`.

A twin registers its tensors in the order of its job's layers, so that a test can copy them across.
A twin whose job has no labels returns its loss.
"""

from twins import classic, held_out, mobile, resnet, unet, yolo

TWINS = {
    "mobilenet-v2": mobile.mobilenet_v2,
    "efficientnet-b0": mobile.efficientnet_b0,
    "resnet50": resnet.resnet50,
    "yolo-fastest": yolo.YoloFastest,
    "yolov4": yolo.YoloV4,
    "unet": unet.UNet,
    "lenet": classic.lenet,
    "cifar10": classic.cifar10,
    "resnet20": resnet.resnet20,
    "alexnet": classic.alexnet,
    "yolov4-tiny": yolo.YoloV4Tiny,
    "held-out-1": held_out.first,
    "held-out-2": held_out.second,
    "held-out-3": held_out.third,
}
