"""Writes gallery.md and its figures: `python docs/make_gallery.py [FOLDER]`."""

import sys
from pathlib import Path

from archdsl.cli.main import main

# The heading, the file's name, and what follows `archdsl draw`.
FIGURES = [
    ("PyramidNet, additive", "pyramidnet_a270", "pyramidnet_a270"),
    ("PyramidNet, multiplicative", "pyramidnet_mul_a27", "pyramidnet_mul_a27"),
    ("Channels against depth", "profile", "--profile pyramidnet_a270 pyramidnet_mul_a27 resnet110"),
    ("ResNet", "resnet50", "resnet50"),
    ("Pre-activation ResNet", "preact_resnet164", "preact_resnet164"),
    ("Wide ResNet", "wrn28_10", "wrn28_10"),
    ("SE-ResNet", "seresnet50", "seresnet50"),
    ("DenseNet", "densenet121", "densenet121"),
    ("GoogLeNet", "googlenet", "googlenet"),
    ("U-Net", "unet", "unet"),
    ("CapsNet", "capsnet_decoder", "capsnet_decoder"),
    ("LeNet-5", "lenet5", "lenet5"),
    ("AlexNet", "alexnet", "alexnet"),
    ("VGG", "vgg16", "vgg16"),
    ("MobileNetV2", "mobilenet_v2", "mobilenet_v2"),
    ("MobileNetV3", "mobilenet_v3_large", "mobilenet_v3_large"),
    ("EfficientNet", "efficientnet_b0", "efficientnet_b0"),
    ("RegNet", "regnet_y_800mf", "regnet_y_800mf"),
    ("ConvNeXt", "convnext_tiny", "convnext_tiny"),
    ("ViT", "vit_b_16", "vit_b_16"),
    ("Swin", "swin_t", "swin_t"),
    ("GPT-2", "gpt2", "gpt2"),
    ("DeepLabV3", "deeplabv3_resnet50", "deeplabv3_resnet50"),
    ("Left to right, for print", "resnet50_print", "resnet50 --direction right --theme print"),
    ("One stage, dark", "resnet50_layer2", "resnet50 --stage layer2 --theme dark"),
    ("Every layer", "resnet20_expanded", "resnet20 --expand"),
]
OPENING = """\
# Gallery

Each figure is what the command above it writes. [Figures](figures.md) explains how to read them.
`python docs/make_gallery.py` makes this page and its pictures.
"""


def make(folder: Path) -> None:
    (folder / "gallery").mkdir(parents=True, exist_ok=True)
    page = OPENING
    for heading, name, arguments in FIGURES:
        picture = f"gallery/{name}.svg"
        if status := main(["draw", *arguments.split(), "-o", str(folder / picture)]):
            sys.exit(status)
        command = f"archdsl draw {arguments} -o {name}.svg"
        page += f"\n## {heading}\n\n`{command}`\n\n![{heading}]({picture})\n"
    (folder / "gallery.md").write_text(page, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    make(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
