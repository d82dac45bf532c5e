"""The operators of operators.py as a practised user of NumPy or PyTorch would write them.

Each takes the operator's inputs and returns a new, contiguous result of the type that tcsched
returns, so no peer gets by with a view.
"""

import numpy as np

# Relative to the largest element. A float32 sum of 64,000 terms needs this much.
TOLERANCES = {"float32": 1e-4, "float64": 1e-12, "int32": 0}


def mismatch(found, inputs, expected):
    """Says how a result differs from the reference, or returns None if they agree."""
    dtype = "int32" if expected.dtype.kind == "i" else inputs[0].dtype.name
    if (found.dtype.name, found.shape) != (dtype, expected.shape):
        return f"gave {found.dtype}{found.shape}, not {dtype}{expected.shape}"
    if not found.flags.c_contiguous:
        return "gave a result that is not contiguous"
    error, allowed = abs(found - expected).max(), TOLERANCES[dtype] * abs(expected).max()
    return None if error <= allowed else f"is off by {error:.3g}, more than {allowed:.3g}"


def blur(x):
    across = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (across[:-2] + across[1:-1] + across[2:]) / 3


# These read the same in both libraries.
COMMON = {
    "gemm_1024": lambda a, b: a @ b,
    "gemm_1024_f64": lambda a, b: a @ b.T,
    "gemm_ragged": lambda a, b: a @ b,
    "gemm_64": lambda a, b: a @ b,
    "gemm_skinny": lambda a, b: a.T @ b,
    "gemm_deep": lambda a, b: a @ b.T,
    "gemm_shallow": lambda a, b: a @ b.T,
    "batched": lambda a, b: a @ b,
    "batched_tiny": lambda a, b: a @ b.mT,
    "blur": blur,
}


def numpy_spellings():
    """By operator name. Convolutions and the like are left out: NumPy has no fast way."""

    def gemm_int8(a, b):
        # Only floats reach BLAS. Up to 1,024 terms stay within 2**24, so float32 is exact.
        return (np.float32(a) @ np.float32(b).T).astype(np.int32)

    def mlp(x, w1, b1, w2, b2, w3, b3):
        for weight, bias in (w1, b1), (w2, b2), (w3, b3):
            x = x @ weight.T
            x += bias
            np.maximum(x, 0, out=x)
        return x

    def softmax(x):
        y = x - x.max(-1, keepdims=True)
        np.exp(y, out=y)
        y /= y.sum(-1, keepdims=True)
        return y

    def batchnorm(x, gain, bias):
        y = x - x.mean((0, 2, 3), keepdims=True)
        variance = np.einsum("ncyx,ncyx->c", y, y) / y[:, 0].size
        y *= (gain / np.sqrt(variance + 1e-5))[:, None, None]
        y += bias[:, None, None]
        return y

    def maxpool(x):
        rows = np.maximum(x[:, :, :-1:2], x[:, :, 1::2])
        return np.maximum(rows[..., :-1:2], rows[..., 1::2])

    def cosine(a, b):
        lengths = np.sqrt(np.vecdot(a, a)) * np.sqrt(np.vecdot(b, b))
        return np.vecdot(a, b) / np.maximum(lengths, 1e-8)

    return COMMON | {
        "gemm_int8": gemm_int8,
        "tensordot": lambda a, b: np.einsum("nikyx,nkjyx->nijyx", a, b),
        "mlp": mlp,
        "softmax": softmax,
        "batchnorm": batchnorm,
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "maxpool": maxpool,
        "transpose": lambda x: x.transpose(1, 0, 3, 2).copy(),
        "cosine": cosine,
        "embedding_bag": lambda table, rows: table.take(rows, 0).sum(1),
        "attention": lambda q, k, v: softmax(q / 8 @ k.mT) @ v,
    }


def torch_spellings():
    """By operator name. The custom ones broadcast, which torch.compile fuses into one loop."""
    import torch
    from torch.nn import functional

    def group_conv(x, weight, bias):
        y = torch.conv2d(x.flatten(1, 2), weight.flatten(0, 1), bias.ravel(), groups=len(bias))
        return y.unflatten(1, bias.shape)

    def separable(x, spatial, spatial_bias, mix, mix_bias):
        middle = torch.conv2d(x, spatial.unsqueeze(1), spatial_bias, groups=len(spatial)).relu_()
        return torch.conv2d(middle, mix[..., None, None], mix_bias).relu_()

    def mlp(x, w1, b1, w2, b2, w3, b3):
        for weight, bias in (w1, b1), (w2, b2), (w3, b3):
            x = functional.linear(x, weight, bias).relu_()
        return x

    def batchnorm(x, gain, bias):
        return functional.batch_norm(x, None, None, gain, bias, training=True)

    def attention(q, k, v):
        # The fused CPU kernel wants a batch dimension.
        y = functional.scaled_dot_product_attention(q[None], k[None], v[None], scale=0.125)
        return y[0].contiguous()

    def gauss_sum(p, q, mass):
        return torch.exp(-(p.unsqueeze(1) - q).square().sum(2)) @ mass

    def shifts(x, height, width):
        """Every window of that size in the last two dimensions, as a view."""
        return x.unfold(-2, height, 1).unfold(-2, width, 1)

    return COMMON | {
        "gemm_int8": lambda a, b: torch._int_mm(a, b.T),
        "conv_resnet": lambda x, weight: torch.conv2d(x, weight),
        "conv_unet3d": lambda x, weight: torch.conv3d(x, weight),
        "tensordot": lambda a, b: torch.einsum("nikyx,nkjyx->nijyx", a, b).contiguous(),
        "conv_bias": lambda x, weight, bias: torch.conv2d(x, weight, bias),
        "group_conv": group_conv,
        "separable": separable,
        "mlp": mlp,
        "softmax": lambda x: torch.softmax(x, -1),
        "batchnorm": batchnorm,
        "sigmoid": lambda x: torch.sigmoid(x),
        "maxpool": lambda x: torch.max_pool2d(x, 2),
        "transpose": lambda x: x.permute(1, 0, 3, 2).contiguous(),
        "cosine": lambda a, b: torch.cosine_similarity(a, b),
        "embedding_bag": lambda table, rows: functional.embedding_bag(rows, table, mode="sum"),
        "attention": attention,
        "min_plus": lambda a, b: (a.unsqueeze(2) + b).amin(1),
        "l1_distance": lambda a, b: (a.unsqueeze(1) - b).abs().sum(2),
        "gauss_sum": gauss_sum,
        "correlation": lambda a, b: (a[:, None, None] * shifts(b, *a.shape[1:])).sum(0),
        "local_conv": lambda x, weight: (shifts(x, *weight.shape[3:]) * weight).sum((2, 3)),
    }
