"""ResNet-18 and ResNet-34 (He et al., 2016) as fixed feature extractors, on weights in PyTorch's layout."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array, lax

BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_STORED_AS = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class ResNet(nn.Module):
    """Maps RGB images in [0, 1] to the 512 averages that the last layer would classify."""

    blocks: tuple[int, ...]

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def layer(inputs: Array, convolution: str, norm: str, filters: int, side: int, stride: int) -> Array:
            # PyTorch pads both ends alike. With a stride of 2, "SAME" does not.
            padding = side // 2
            if min(inputs.shape[1:3]) < side:  # XLA's CPU convolution is very slow on a map smaller than its kernel
                padded = jnp.pad(inputs, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
                inputs, padding = lax.optimization_barrier(padded), 0
            options: dict[str, Any] = {"padding": padding, "use_bias": False, "precision": lax.Precision.HIGHEST}
            outputs = nn.Conv(filters, (side, side), stride, name=convolution, **options)(inputs)
            return nn.BatchNorm(use_running_average=True, epsilon=1e-5, name=norm)(outputs)

        hidden = nn.relu(layer((images - _IMAGENET_MEAN) / _IMAGENET_STD, "conv1", "bn1", 64, 7, 2))
        hidden = nn.max_pool(hidden, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                name, filters, stride = f"layer{stage + 1}.{block}", 64 * 2**stage, 2 if stage and not block else 1
                inner = nn.relu(layer(hidden, f"{name}.conv1", f"{name}.bn1", filters, 3, stride))
                inner = layer(inner, f"{name}.conv2", f"{name}.bn2", filters, 3, 1)
                if stride > 1:
                    hidden = layer(hidden, f"{name}.downsample.0", f"{name}.downsample.1", filters, 1, stride)
                hidden = nn.relu(hidden + inner)
        return hidden.mean((1, 2))


def resnet_features(name: str, weights: Mapping[str, np.ndarray], batch: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function of up to `batch` images. Shorter batches are padded, so that it compiles once."""
    variables = jax.device_put(_as_variables(name, weights))

    def features(images: np.ndarray) -> np.ndarray:
        padded = np.zeros((batch, *images.shape[1:3], 3), np.float32)
        padded[: len(images)] = images
        return np.asarray(_forward(name, variables, padded))[: len(images)]

    return features


@functools.partial(jax.jit, static_argnums=0)
def _forward(name: str, variables: Any, images: Array) -> Any:
    return ResNet(BLOCKS[name]).apply(variables, images)


@functools.cache
def _shapes(name: str) -> dict[tuple[str, ...], Any]:
    shapes = jax.eval_shape(lambda: ResNet(BLOCKS[name]).init(jax.random.key(0), jnp.zeros((1, 32, 32, 3))))
    return traverse_util.flatten_dict(shapes)


def _as_variables(name: str, weights: Mapping[str, np.ndarray]) -> Any:
    left = {key: value for key, value in weights.items() if not key.startswith("fc.") and "num_batches" not in key}
    advice = f"Give the weights of a {name}, named as timm or torchvision names them."
    variables = {}
    for path, expected in _shapes(name).items():
        key = f"{path[1]}.{_STORED_AS[path[2]]}"
        if key not in left:
            raise ValueError(f"The weights have no {key!r}. {advice}")
        stored = np.asarray(left.pop(key), np.float32)
        variables[path] = stored.transpose(2, 3, 1, 0) if stored.ndim == 4 else stored
        if variables[path].shape != expected.shape:
            raise ValueError(f"The weights' {key!r} has the wrong shape, {stored.shape}. {advice}")
    if left:  # a deeper network holds every layer of a shallower one
        raise ValueError(f"The weights have layers that {name} lacks, such as {min(left)!r}. {advice}")
    return traverse_util.unflatten_dict(variables)
