"""Models as people write them by hand. Each states the shapes of its inputs, without the batch."""

import math
from collections import namedtuple
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

MODELS = {}


def takes(*shapes):
    """A shape is a tuple, or `(count, words)` in a list for token ids."""

    def register(kind):
        kind.shapes = shapes
        MODELS[kind.__name__] = kind
        return kind

    return register


def example(model, batch=2):
    return tuple(
        torch.randint(shape[1], (batch, shape[0]))
        if isinstance(shape, list)
        else torch.randn(batch, *shape)
        for shape in model.shapes
    )


@takes((1, 28, 28))
class LeNet(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2 = nn.Linear(256, 32), nn.Linear(32, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), (2, 2))
        x = F.relu(F.max_pool2d(F.dropout2d(self.conv2(x), 0.2, self.training), 2))
        x = x.view(-1, 16 * 4 * 4)
        x = F.dropout(torch.relu(self.fc1(x)), training=self.training)
        return F.log_softmax(self.fc2(x), dim=1)


class Basic(nn.Module):
    def __init__(self, inputs, width, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        nn.init.zeros_(self.bn2.weight)
        self.relu, self.shortcut = nn.ReLU(inplace=True), nn.Sequential()
        if stride != 1 or inputs != width:
            projection = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(width))

    def forward(self, x):
        identity = self.shortcut(x)
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += identity
        return self.relu(out)


@takes((3, 16, 16))
class SmallResNet(nn.Module):
    def __init__(self, blocks=2):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.layer1 = nn.Sequential(*[Basic(8, 8) for _ in range(blocks)])
        self.layer2 = nn.Sequential(Basic(8, 16, 2), Basic(16, 16))
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        out = self.layer2(self.layer1(F.relu(self.bn(self.conv(x)))))
        out = F.avg_pool2d(out, out.size()[2:])
        return self.fc(out.view(out.size(0), -1))


@takes((1, 8, 8))
class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(64, 32), nn.Linear(32, 32), nn.Linear(32, 32)])
        self.norm, self.drop, self.out = nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 1)

    def forward(self, x):
        x = x.reshape(x.shape[0], -1) / 255.0
        for layer in self.layers:
            x = self.drop(F.leaky_relu(layer(x), 0.2))
        return torch.sigmoid(self.out(self.norm(x).tanh()))


@takes((3, 12, 12), (5,))
class ImageAndTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.table, self.head = nn.Conv2d(3, 4, 3), nn.Linear(5, 6), nn.Linear(10, 3)

    def forward(self, image, table):
        features = self.conv(image).relu().mean(dim=(2, 3))
        return self.head(torch.cat([features, F.elu(self.table(table))], dim=1))


@takes((1, 10, 10), (1, 10, 10))
class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 8))
        self.score = nn.Linear(8, 1)

    def forward(self, left, right):
        return self.score(torch.abs(self.tower(left) - self.tower(right)))


@takes((4, 8, 8))
class UsedTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding="same"), nn.BatchNorm2d(4)

    def forward(self, x):
        for _ in range(2):
            x = x + F.gelu(self.bn(self.conv(x)))
        return x


@takes((3, 8, 8))
class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.pool = nn.Conv2d(3, 6, 3), nn.AdaptiveAvgPool2d((1, 1))
        self.kind, self.box = nn.Linear(6, 5), nn.Linear(6, 4)

    def heads(self, x):
        x = torch.flatten(self.pool(self.body(x).relu_()), 1)
        return self.kind(x), self.box(x).sigmoid()

    def forward(self, x):
        return self.heads(x)


@takes((3, 8, 8))
class InDict(TwoHeads):
    def forward(self, x):
        kind, box = self.heads(x)
        return {"kind": kind, "the box": box, "loss": None}


@dataclass
class Found:
    kind: torch.Tensor
    box: torch.Tensor


@takes((3, 8, 8))
class InDataclass(TwoHeads):
    def forward(self, x):
        return Found(*self.heads(x))


@takes((3, 8, 8))
class InNamedTuple(TwoHeads):
    def forward(self, x):
        return namedtuple("Pair", "kind box")(*self.heads(x))


@takes((1, 16, 16))
class SmallUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2 = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 8, 3, padding=1)
        self.middle, self.pool = nn.Conv2d(8, 8, 3, padding=1), nn.MaxPool2d(2, 2)
        self.up2, self.up1 = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        a = F.relu(self.down1(x))
        b = F.relu(self.down2(self.pool(a)))
        x = torch.cat((self.up2(self.middle(self.pool(b))), b), 1)
        x = F.interpolate(x, size=a.shape[-2:], mode="bilinear", align_corners=False)
        return self.up1(torch.cat([x, a], dim=1))


@takes((16,))
class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 8 * 4 * 4)
        self.body = nn.Sequential(
            nn.BatchNorm2d(8),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(8, 4, 3, stride=1, padding=1),
            nn.BatchNorm2d(4, 0.8),
            nn.LeakyReLU(0.2, inplace=True),
            nn.ConvTranspose2d(4, 1, 3, 2, 1, output_padding=1),
            nn.Tanh(),
        )

    def forward(self, z):
        return self.body(self.fc(z).view(z.shape[0], 8, 4, 4))


@takes((8, 6, 6))
class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(8, 2), nn.ReLU(), nn.Linear(2, 8), nn.Sigmoid())
        self.spatial = nn.Conv2d(2, 1, 3, padding=1)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        b, c, _, _ = x.size()
        y = x * self.fc(F.adaptive_avg_pool2d(x, 1).view(b, c)).view(b, c, 1, 1).expand_as(x)
        peak, _ = torch.max(y, dim=1, keepdim=True)
        both = torch.cat([torch.mean(y, dim=1, keepdim=True), peak], dim=1)
        return self.gamma * y * torch.sigmoid(self.spatial(both)) + x


@takes((2, 40))
class Signal(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.fc = nn.Conv1d(2, 6, 5), nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x):
        x = F.max_pool1d(F.relu(self.bn(self.conv(F.pad(x, (4, 0))))), 2)
        return F.softmax(self.fc(x.mean(-1)), dim=-1)


@takes([12, 50])
class TextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8, padding_idx=0)
        self.convs = nn.ModuleList([nn.Conv1d(8, 4, k) for k in (2, 3, 4)])
        self.fc = nn.Linear(12, 2)

    def forward(self, text):
        x = self.embed(text).permute(0, 2, 1)
        maps = [F.relu(conv(x)) for conv in self.convs]
        return self.fc(torch.cat([F.max_pool1d(m, m.shape[2]).squeeze(2) for m in maps], dim=1))


class CausalAttention(nn.Module):
    def __init__(self, width, heads, length):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads, self.drop = heads, nn.Dropout(0.1)
        self.register_buffer("mask", torch.tril(torch.ones(length, length))[None, None])

    def forward(self, x):
        b, t, c = x.shape
        q, k, v = (
            part.view(b, t, self.heads, c // self.heads).transpose(1, 2)
            for part in self.qkv(x).split(c, dim=2)
        )
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.mask[:, :, :t, :t] == 0, float("-inf"))
        y = self.drop(F.softmax(scores, dim=-1)) @ v
        return self.out(y.transpose(1, 2).contiguous().view(b, t, c))


@takes([10, 30])
class TinyGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(30, 16), nn.Embedding(10, 16)
        self.norm, self.attention = nn.LayerNorm(16), CausalAttention(16, 4, 10)
        self.head = nn.Linear(16, 30, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
        return self.head(x + self.attention(self.norm(x)))


@takes((3, 8, 8))
class TinyViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 12, 4, 4)
        self.cls, self.pos = (
            nn.Parameter(torch.zeros(1, 1, 12)),
            nn.Parameter(torch.randn(1, 5, 12)),
        )
        layer = nn.TransformerEncoderLayer(12, 3, 24, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(12, 4)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls.repeat(x.size(0), 1, 1), x], dim=1) + self.pos
        return self.head(self.encoder(x)[:, 0])
