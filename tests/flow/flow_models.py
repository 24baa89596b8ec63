"""The flow's models: real architectures with seeded weights, narrow enough for CI."""

from dataclasses import dataclass

import torch
import transformers as tf
from torch import nn

SIDE, TOKENS, VOCABULARY, CLASSES = 64, 16, 300, 20


class Add(nn.Module):
    def forward(self, x, y):
        return x + y


class AddMul(nn.Module):
    def forward(self, a, x, b):
        return a @ x + b


class Classifier(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return self.model(pixel_values).logits


class Encoder(Classifier):
    def forward(self, input_ids):
        return self.model(input_ids).last_hidden_state


@dataclass(frozen=True)
class Model:
    module: object  # makes it
    inputs: object  # makes that many samples


def noise(**shapes):
    return lambda count: {name: torch.randn(count, *shape) for name, shape in shapes.items()}


def images(count):
    """Coarse blobs of colour, which differ after pooling as photographs do. Noise would not."""
    coarse = torch.rand(count, 3, 3, 3) + torch.rand(count, 3, 1, 1) - 1
    return {"pixel_values": nn.functional.interpolate(coarse, SIDE, mode="bilinear")}


def tokens(count):
    return {"input_ids": torch.randint(VOCABULARY, (count, TOKENS))}


def settled(model):
    """As initialised, a deep CNN loses its input and amplifies rounding noise. Not after this."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1:
            nn.init.uniform_(layer.weight, -0.2, 1.0)
        elif isinstance(layer, nn.Conv2d):
            nn.init.orthogonal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0  # so one batch sets the statistics
            nn.init.uniform_(layer.weight, 0.5, 0.8)
            nn.init.uniform_(layer.bias, 0.5, 1.0)
    with torch.no_grad():
        model.train()(**images(16))
    return Classifier(model.eval())


def mv2():
    config = tf.MobileNetV2Config(
        depth_multiplier=0.35, image_size=SIDE, tf_padding=False, num_labels=CLASSES
    )
    return settled(tf.MobileNetV2ForImageClassification(config))


def resnet50():
    config = tf.ResNetConfig(
        embedding_size=16, hidden_sizes=[64, 128, 256, 512], num_labels=CLASSES
    )
    return settled(tf.ResNetForImageClassification(config))


_TRANSFORMER = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,  # with the default, attention is flat
}


def vit():
    config = tf.ViTConfig(image_size=SIDE, num_labels=CLASSES, **_TRANSFORMER)
    return Classifier(tf.ViTForImageClassification(config))


def bert():
    config = tf.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=32, **_TRANSFORMER)
    return Encoder(tf.BertModel(config, add_pooling_layer=False))


MODELS = {
    "linear": Model(lambda: nn.Linear(64, 24), noise(input=[64])),
    "add": Model(Add, noise(x=[256], y=[256])),
    "add_mul": Model(AddMul, noise(a=[8, 16], x=[16, 8], b=[8, 8])),
    "mv2": Model(mv2, images),
    "resnet50": Model(resnet50, images),
    "vit": Model(vit, images),
    "bert": Model(bert, tokens),
}
