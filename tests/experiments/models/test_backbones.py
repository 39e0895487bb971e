import functools

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import traverse_util

from ouidecay_jax.experiments import models

KEY = jax.random.key(0)

TORCHVISION = {
    "mobilenet_v2": (models.MobileNetV2, 3_504_872),
    "resnet50": (models.ResNet50, 25_557_032),
    "densenet121": (models.DenseNet121, 7_978_856),
    "efficientnet_b0": (models.EfficientNetB0, 5_288_548),
}


@pytest.mark.parametrize("name", TORCHVISION)
def test_parameter_counts_are_torchvision_s(name):
    backbone, expected = TORCHVISION[name]
    shapes = jax.eval_shape(backbone(num_classes=1000).init, KEY, np.ones((1, 32, 32, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == expected


def list_layers_in_call_order(model, x):
    paths = []

    def record_path(method, args, kwargs, context):
        if isinstance(context.module, nn.Conv | nn.Dense | nn.BatchNorm):
            paths.append(context.module.path)
        return method(*args, **kwargs)

    with nn.intercept_methods(record_path):
        jax.eval_shape(model.init, KEY, x)
    return list(dict.fromkeys(paths))


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision_s_weights_give_its_logits(name):
    """Opt in by installing torch and torchvision."""
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    torch.manual_seed(0)
    reference, x = (
        torchvision.models.get_model(name),
        np.random.default_rng(0).standard_normal((8, 64, 64, 3), np.float32),
    )
    images = torch.from_numpy(x).permute(0, 3, 1, 2)
    kinds = (torch.nn.Conv2d, torch.nn.Linear, torch.nn.BatchNorm2d)
    called = []
    for layer in (module for module in reference.modules() if isinstance(module, kinds)):
        layer.register_forward_hook(lambda module, *_: called.append(module))
        if layer.bias is not None:
            torch.nn.init.normal_(layer.bias, 0.5, 0.2)
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, 0.3, 0.7)
            layer.momentum = 1.0
    with torch.no_grad():
        reference.train()(
            images
        )  # Fits the statistics, without which a fresh network's activations vanish.
        called.clear()
        expected = reference.eval()(images).numpy()

    model, flat = TORCHVISION[name][0](num_classes=1000), {}
    for path, layer in zip(list_layers_in_call_order(model, x), called, strict=True):
        for key, tensor in layer.state_dict().items():
            value = tensor.numpy()
            if key == "weight" and value.ndim > 1:
                flat["params", *path, "kernel"] = value.transpose(*range(2, value.ndim), 1, 0)
            elif key in ("weight", "bias"):
                flat["params", *path, key.replace("weight", "scale")] = value
            elif key.startswith("running_"):
                flat["batch_stats", *path, key.removeprefix("running_")] = value
    apply = jax.jit(functools.partial(model.apply, train=False))
    assert expected.std(0).mean() > 1e-2
    np.testing.assert_allclose(apply(traverse_util.unflatten_dict(flat), x), expected, atol=1e-4)


def test_a_linear_head_has_the_initialization_of_torch_nn_linear():
    class Head(models.MobileNetV2):
        @nn.compact
        def __call__(self, x):
            return self.head(x, False, 0.0, nn.initializers.zeros)

    params = Head(200, head_init="linear").init(KEY, np.ones((1, 1, 1, 100)))["params"]["Dense_0"]
    for values in params.values():
        assert 0.095 < abs(values).max() <= 0.1
        assert values.std() == pytest.approx(0.1 / 3**0.5, rel=0.1)
