"""A frozen ImageNet ResNet-18 with a new head. It needs `pip install transformers`."""

from torch import nn
from transformers import ResNetForImageClassification

BACKBONE = ResNetForImageClassification.from_pretrained("microsoft/resnet-18").resnet


class FrozenResNet(nn.Module):
    def __init__(self, side):
        super().__init__()
        self.side = side
        self.backbone = BACKBONE.requires_grad_(False)
        self.head = nn.Linear(512, 1)

    def forward(self, pixels):
        images = pixels.view(-1, 1, self.side, self.side).expand(-1, 3, -1, -1)
        return self.head(self.backbone(images).pooler_output.flatten(1))


def build(model, layout):
    return FrozenResNet(layout.side)
