import torch
import torch.nn.functional as F
from torch import nn


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


class BasicBlock(nn.Module):
    """As torchvision writes it: one ReLU module, called twice, and in-place operations."""

    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = None
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, width=4, classes=3):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(BasicBlock(width, width), BasicBlock(width, width))
        self.layer2 = nn.Sequential(
            BasicBlock(width, 2 * width, 2), BasicBlock(2 * width, 2 * width)
        )
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(2 * width, classes)

    def forward(self, x):
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        return self.fc(torch.flatten(self.avgpool(self.layer2(self.layer1(x))), 1))


class Encoder(nn.Module):
    """Token ids, with 0 for padding, to logits."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embedding = nn.Embedding(30, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.head = nn.Linear(16, 3)

    def forward(self, ids):
        tokens = self.embedding(ids if self.batch_first else ids.T)
        states = self.encoder(tokens, src_key_padding_mask=ids == 0)
        return self.head(states[:, 0] if self.batch_first else states[0])


class Recurrent(nn.Module):
    def __init__(self, kind, batch_first, packed):
        super().__init__()
        self.packed = packed
        self.embedding = nn.Embedding(30, 8, padding_idx=0)
        self.rnn = kind(8, 12, batch_first=batch_first)
        self.head = nn.Linear(12, 3)

    def forward(self, ids):
        first, lengths = self.rnn.batch_first, (ids != 0).sum(1)
        x = self.embedding(ids if first else ids.T)
        if self.packed:
            _, state = self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, first, False))
            return self.head((state[0] if isinstance(state, tuple) else state)[-1])
        states = self.rnn(x)[0] if first else self.rnn(x)[0].transpose(0, 1)
        return self.head(states[torch.arange(len(ids)), lengths - 1])


def sentences(n=100, padded_to=10):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, 30, (n, 10), generator=generator)
    lengths = torch.randint(3, 11, (n, 1), generator=generator)
    ids = F.pad(ids * (torch.arange(10) < lengths), (0, padded_to - 10))
    return ids, torch.randint(3, (n,), generator=generator)


def with_random_statistics(net):
    for module in net.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_var.uniform_(0.2, 3)
            module.weight.data.uniform_(-2, 2)
    return net.eval()
