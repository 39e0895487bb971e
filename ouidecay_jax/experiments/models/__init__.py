"""Linen models, all called as `model(x, train=...)`."""

from ouidecay_jax.experiments.models._densenet import DenseNet121
from ouidecay_jax.experiments.models._mobile import EfficientNetB0, MobileNetV2
from ouidecay_jax.experiments.models._resnet import ResNet50
from ouidecay_jax.experiments.models._small import CNN, MLP, Transformer

__all__ = ["CNN", "MLP", "DenseNet121", "EfficientNetB0", "MobileNetV2", "ResNet50", "Transformer"]
