"""Writes weights in Paddle's names and layout."""

import pickle

import numpy as np
import torch
import torch.nn.functional as F
import yaml

CLASSES = 4


class Paddle:
    """Paddle's layers at inference. Each weight is drawn when it is first used."""

    def __init__(self):
        self.state, self.rng = {}, np.random.default_rng(0)

    def weight(self, name, *shape, low=-0.4, high=0.4):
        drawn = self.rng.uniform(low, high, shape).astype(np.float32)
        return torch.from_numpy(self.state.setdefault(name, drawn))

    def linear(self, name, x, outputs):
        matrix = self.weight(f"{name}.weight", x.shape[-1], outputs)
        return x @ matrix + self.weight(f"{name}.bias", outputs)

    def conv(self, name, x, outputs, side, stride=1, groups=1, bias=True):
        kernel = self.weight(f"{name}.weight", outputs, x.shape[1] // groups, side, side)
        shift = self.weight(f"{name}.bias", outputs) if bias else None
        return F.conv2d(x, kernel, shift, stride, side // 2, groups=groups)

    def affine(self, name, size):
        scale = self.weight(f"{name}.weight", size, low=0.5, high=1.5)
        return scale, self.weight(f"{name}.bias", size)

    def batch_norm(self, name, x):
        size = x.shape[1]
        variance = self.weight(f"{name}._variance", size, low=0.5, high=1.5)
        return F.batch_norm(
            x, self.weight(f"{name}._mean", size), variance, *self.affine(name, size)
        )

    def layer_norm(self, name, x, eps):
        return F.layer_norm(x, x.shape[-1:], *self.affine(name, x.shape[-1]), eps)

    def dropout(self, x, share):
        return x * (1 - share)  # The mode that PaddleOCR asks for, `downscale_in_infer`.

    def save(self, file):
        file.write_bytes(pickle.dumps(self.state | {"StructuredToParameterName@@": {}}, 2))


def on_grid(layer, x):
    """Applies a layer that takes the channels first to (batch, height, width, channels)."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def unit(p, name, x, outputs, side, activation, **options):
    x = on_grid(lambda x: p.conv(f"{name}.conv", x, outputs, side, **options), x)
    return activation(on_grid(lambda x: p.batch_norm(f"{name}.norm", x), x))


def block(p, name, x, heads, conv=None, pre_norm=False, ratio=4, act=F.gelu, eps=1e-6):
    """`conv` is the name of its convolution. Without one, it has global attention."""
    dim = x.shape[-1]

    def mixer(x):
        if conv:
            return on_grid(lambda x: p.conv(f"{name}.{conv}", x, dim, 5, groups=heads), x)
        qkv = p.linear(f"{name}.mixer.qkv", x, 3 * dim).reshape(len(x), -1, 3, heads, dim // heads)
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        return p.linear(f"{name}.mixer.proj", mixed.transpose(1, 2).reshape(x.shape), dim)

    def mlp(x):
        return p.linear(f"{name}.mlp.fc2", act(p.linear(f"{name}.mlp.fc1", x, ratio * dim)), dim)

    for norm, branch in ((f"{name}.norm1", mixer), (f"{name}.norm2", mlp)):
        if pre_norm:
            x = x + branch(p.layer_norm(norm, x, eps))
        else:
            x = p.layer_norm(norm, x + branch(x), eps)
    return x


def stem(p, name, x):
    for n, outputs in enumerate((4, 8)):
        x = unit(p, f"{name}.{n}", x, outputs, 3, F.gelu, stride=2)
    return x


def merge(p, name, x):
    x = on_grid(lambda x: p.conv(f"{name}.conv", x, 16, 3, stride=(2, 1)), x)
    return p.layer_norm(f"{name}.norm", x, 1e-5)


def svtr_backbone(p, x):
    x = stem(p, "backbone.patch_embed.proj", x)
    x = x + p.weight("backbone.pos_embed", 1, x.shape[1] * x.shape[2], 8).view(x.shape[1:])
    x = block(p, "backbone.blocks1.0", x, 2, "mixer.local_mixer", pre_norm=True)
    for stage in (2, 3):
        x = merge(p, f"backbone.sub_sample{stage - 1}", x)
        x = block(p, f"backbone.blocks{stage}.0", x, 2, pre_norm=True)
    return p.layer_norm("backbone.norm", x, 1e-6)


def svtrv2_backbone(p, x):
    x = stem(p, "backbone.pope.patch_embed", x)
    x = block(p, "backbone.stages.0.blocks.0", x, 2, "mixer")
    x = merge(p, "backbone.stages.0.downsample", x)
    x = block(p, "backbone.stages.1.blocks.0", x, 2, "mixer")
    return block(p, "backbone.stages.1.blocks.2", x, 2)  # Number 1 only flattens.


def ctc_head(p, x):
    row = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), (1, 8))
    row = p.dropout(F.hardswish(p.conv("backbone.last_conv", row, 16, 1, bias=False)), 0.25)
    return p.linear("head.fc", row[:, :, 0].transpose(1, 2), CLASSES)


def multi_head(p, x):
    def swish_unit(name, x, outputs, side):
        return unit(p, f"{neck}.{name}", x, outputs, side, F.silu, bias=False)

    neck = "head.ctc_encoder.encoder"
    row = on_grid(lambda x: F.avg_pool2d(x, (x.shape[2], 2)), x)
    x = swish_unit("conv2", swish_unit("conv1", row, 2, 3), 16, 1)
    x = block(p, f"{neck}.svtr_block.0", x, 8, pre_norm=True, ratio=2, act=F.silu, eps=1e-5)
    x = swish_unit("conv3", p.layer_norm(f"{neck}.norm", x, 1e-6), 16, 1)
    x = swish_unit("conv1x1", swish_unit("conv4", torch.cat([row, x], 3), 2, 3), 8, 1)
    p.linear("head.gtc_head.decoder.0.mlp.fc1", x, 2)
    return p.linear("head.ctc_head.fc", x[:, 0], CLASSES)


SVTR = {
    "name": "SVTRNet", "img_size": [48, 64], "embed_dim": [8, 16, 16], "depth": [1, 1, 1],
    "num_heads": [2, 2, 2], "mixer": ["Conv", "Global", "Global"], "local_mixer": [[5, 5]] * 3,
    "prenorm": False, "out_char_num": 8, "out_channels": 16, "last_drop": 0.25,
}  # fmt: skip
SVTRV2 = {
    "name": "SVTRv2", "dims": [8, 16], "depths": [1, 2], "num_heads": [2, 2], "use_pool": True,
    "mixer": [["Conv"], ["Conv", "Global"]], "sub_k": [[2, 1], [-1, -1]],
}  # fmt: skip
NECK = {"name": "svtr", "dims": 8, "depth": 1, "hidden_dims": 16}
MULTI_HEAD = {"name": "MultiHead", "head_list": [{"CTCHead": {"Neck": NECK}}, {"NRTRHead": None}]}
NETWORKS = {
    "svtr": (SVTR, {"name": "CTCHead"}, svtr_backbone, ctc_head),
    "svtr-large": (
        SVTR | {"last_stage": False}, MULTI_HEAD | {"use_pool": True}, svtr_backbone, multi_head
    ),
    "svtrv2": (SVTRV2, MULTI_HEAD, svtrv2_backbone, multi_head),
}  # fmt: skip


def write_peer(folder, network, decode=None, dictionary="dict.txt", entries="abc"):
    """Writes a config and weights. Returns the weights, and what they make of an input."""
    backbone_keys, head_keys, backbone, head = NETWORKS[network]
    (folder / dictionary).write_text("\n".join(entries), encoding="utf-8")
    decode = decode or {"DecodeImage": {"img_mode": "BGR"}}
    settings = {
        "Global": {"character_dict_path": dictionary},
        "Architecture": {"Backbone": backbone_keys, "Head": head_keys},
        "Train": {
            "dataset": {"transforms": [decode, {"RecResizeImg": {"image_shape": [3, 48, 64]}}]}
        },
    }
    (folder / "peer.yml").write_text(yaml.safe_dump(settings))
    paddle = Paddle()

    def forward(pixels):
        return head(paddle, backbone(paddle, pixels / 127.5 - 1))

    forward(torch.zeros(1, 48, 64, 3))
    paddle.save(folder / "best.pdparams")
    return paddle, forward
