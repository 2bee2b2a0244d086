"""Modules as people write them, each with an example input."""

import torch
from torch import nn
from torch.nn import functional as F


class Custom(nn.Module):
    """Children in the given order, and any function of the module and its input as ``forward``."""

    def __init__(self, forward, **children):
        super().__init__()
        self.run = forward
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.run(self, x)


def repeat(count, make):
    return nn.Sequential(*(make() for _ in range(count)))


def images():
    return torch.randn(2, 3, 16, 16)


def vectors():
    return torch.randn(4, 16)


def tokens():
    return torch.randint(50, (2, 6))


def lenet():
    def forward(m, x):
        x = m.pool(F.relu(m.conv2(m.pool(F.relu(m.conv1(x))))))
        return m.fc2(F.relu(m.fc1(x.flatten(1))))

    layers = {"conv1": nn.Conv2d(3, 6, 3), "pool": nn.MaxPool2d(2), "conv2": nn.Conv2d(6, 8, 3)}
    return Custom(forward, **layers, fc1=nn.Linear(32, 20), fc2=nn.Linear(20, 10)), images()


def activation_declared_last():
    layers = {"fc1": nn.Linear(16, 24), "fc2": nn.Linear(24, 24), "fc3": nn.Linear(24, 5)}
    forward = lambda m, x: m.fc3(m.relu(m.fc2(m.relu(m.fc1(x)))))  # noqa: E731
    return Custom(forward, **layers, relu=nn.ReLU()), vectors()


def lists_walked_together():
    def forward(m, x):
        for layer, norm in zip(m.layers, m.norms, strict=True):
            x = F.relu(norm(layer(x)))
        return m.out(x)

    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(11))
    norms = nn.ModuleList(nn.BatchNorm1d(16) for _ in range(11))
    return Custom(forward, layers=layers, norms=norms, out=nn.Linear(16, 3)), vectors()


def autoencoder():
    def forward(m, x):
        hidden = F.relu(m.fc1(x))
        return m.fc4(F.relu(m.fc3(m.fc22(hidden)))), m.fc21(hidden)

    encoder = {"fc1": nn.Linear(16, 24), "fc21": nn.Linear(24, 4), "fc22": nn.Linear(24, 4)}
    return Custom(forward, **encoder, fc3=nn.Linear(4, 20), fc4=nn.Linear(20, 16)), vectors()


def generator():
    def up(inputs, outputs):
        return nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)

    layers = [up(3, 16), nn.BatchNorm2d(16), nn.ReLU(), up(16, 8), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*layers, up(8, 3)), images()


def unet():
    def stage(inputs, outputs):
        first, second = nn.Conv2d(inputs, outputs, 3, 1, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

    def forward(m, x):
        first = m.enc1(x)
        return m.final(m.dec1(torch.cat([first, m.enc2(first)], 1)))

    parts = {"enc1": stage(3, 8), "enc2": stage(8, 20), "dec1": stage(28, 8)}
    return Custom(forward, **parts, final=nn.Conv2d(8, 2, 1)), images()


def bottlenecks():
    from timm.models.resnet import Bottleneck, ResNet

    options = {"channels": (8, 8, 16, 16), "cardinality": 2, "base_width": 32}
    gated = {"block_args": {"attn_layer": "se"}, "num_classes": 10}
    return ResNet(Bottleneck, (2, 1, 1, 1), **options, **gated), torch.randn(2, 3, 64, 64)


def inverted_residuals():
    from torchvision.models import mobilenet_v2

    stages = [[1, 8, 1, 1], [6, 16, 3, 2], [6, 24, 2, 1]]
    return mobilenet_v2(num_classes=10, inverted_residual_setting=stages), images()


def separate_heads():
    def head():
        layers = {name: nn.Linear(32, 8, bias=False) for name in ("key", "query", "value")}
        attend = F.scaled_dot_product_attention
        return Custom(lambda m, x: attend(m.query(x), m.key(x), m.value(x)), **layers)

    def attention(m, x):
        return m.proj(torch.cat([head(x) for head in m.heads], -1))

    def forward(m, x):
        x = x + m.sa(m.ln1(x))
        return x + m.ffwd(m.ln2(x))

    def block():
        heads = nn.ModuleList(head() for _ in range(4))
        sa = Custom(attention, heads=heads, proj=nn.Linear(32, 32))
        ffwd = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        return Custom(forward, sa=sa, ffwd=ffwd, ln1=nn.LayerNorm(32), ln2=nn.LayerNorm(32))

    parts = {"token_embedding_table": nn.Embedding(50, 32), "blocks": repeat(2, block)}
    parts |= {"ln_f": nn.LayerNorm(32), "lm_head": nn.Linear(32, 50)}
    run = lambda m, x: m.lm_head(m.ln_f(m.blocks(m.token_embedding_table(x))))  # noqa: E731
    return Custom(run, **parts), tokens()


def stock_transformer():
    transformer = nn.Transformer(16, 2, 2, 2, 24, batch_first=True)
    forward = lambda m, x: m.out(m.transformer(x, x))  # noqa: E731
    return Custom(forward, transformer=transformer, out=nn.Linear(16, 3)), torch.randn(2, 5, 16)


def recurrent():
    parts = {"encoder": nn.Embedding(50, 12), "rnn": nn.GRU(12, 16, 2, bidirectional=True)}
    forward = lambda m, x: m.decoder(m.rnn(m.encoder(x))[0])  # noqa: E731
    return Custom(forward, **parts, decoder=nn.Linear(32, 50)), tokens()


def task_heads():
    trunk = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
    heads = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    forward = lambda m, x: [head(m.body(x)) for head in m.heads]  # noqa: E731
    return Custom(forward, body=trunk, heads=heads), vectors()
