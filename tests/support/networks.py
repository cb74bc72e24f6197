"""GPT-2 and ResNet-50 at their real sizes, with weights of no meaning, to be compiled."""

from tinycore import Tensor, nn
from tinycore_models.gpt2 import Config
from tinycore_models.settings import Settings
from tinycore_models.weights import Weights


def filled(*shape, dtype="float32"):
    return Tensor.ones(*shape, dtype=dtype).contiguous().realize()


def gpt2(dtype):
    """A prompt and then a token. Further layers would repeat the kernels of the first two."""
    shapes = {"wte": (50257, 768), "wpe": (1024, 768), "ln_f": (768,)}
    for layer in ("h.0", "h.1"):
        shapes |= {f"{layer}.ln_1": (768,), f"{layer}.ln_2": (768,)}
        shapes |= {f"{layer}.attn.c_attn": (768, 2304), f"{layer}.attn.c_proj": (768, 768)}
        shapes |= {f"{layer}.mlp.c_fc": (768, 3072), f"{layer}.mlp.c_proj": (3072, 768)}
    entries = {f"{name}.weight": filled(*shape, dtype=dtype) for name, shape in shapes.items()}
    entries |= {f"{name}.bias": filled(shape[-1], dtype=dtype) for name, shape in shapes.items()}
    model = Config.parse(Settings({"n_layer": 2})).build(Weights(entries))
    model(list(range(20)), 0).argmax().realize()
    model([7], 20).argmax().realize()


def resnet50(dtype):
    def layer(x, outputs, size, stride=1):
        x = x.conv2d(
            filled(outputs, x.shape[1], size, size, dtype=dtype), None, 1, stride, 1, size // 2
        )
        norm = nn.BatchNorm(outputs)
        for name in ("weight", "bias", "running_mean", "running_var"):
            setattr(norm, name, filled(outputs, dtype=dtype))
        return norm(x).cast(dtype)

    x = layer(filled(8, 3, 224, 224, dtype=dtype), 64, 7, 2).relu().max_pool2d((3, 3), 2, padding=1)
    for stage, count in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            y = layer(layer(layer(x, width, 1).relu(), width, 3, stride).relu(), 4 * width, 1)
            x = (y + (x if block else layer(x, 4 * width, 1, stride))).relu()
    (x.mean((2, 3)) @ filled(1000, 2048, dtype=dtype).T).softmax().realize()
