"""What a runner does beyond single operators: shapes, control flow, TinyJit and gradients."""

import io
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from graphs import check, noise, parse, peer
from numpy.testing import assert_allclose, assert_array_equal

from tinycore import Context, GlobalCounters, JitError, Tensor, TinyJit, nn
from tinycore_onnx import OnnxRunner, backend

HEADS = """
g (float[batch, length, 6] x) => (float[batch, 2, length, 3] y) {
    sizes = Shape(x)
    front = Slice(sizes, zero, two)
    width = Gather(sizes, two)
    half = Div(width, two)
    target = Concat<axis=0>(front, two, half)
    heads = Reshape(x, target)
    y = Transpose<perm=[0, 2, 1, 3]>(heads)
}"""
LINEAR = "g (float[n, 4] x) => (float[n, 3] y) { y = Gemm(x, w, b) }"


def linear():
    return parse(LINEAR, w=noise(4, 3), b=noise(3))


def test_shape_arithmetic_runs_no_kernel_and_follows_dynamic_axes():
    model = parse(HEADS, zero=[0], two=[2])
    calls = [{"x": noise(*shape, 6, seed=i)} for i in range(3) for shape in [(1, 5), (3, 2)]]
    runner, x = check(model, *calls, jit=True), Tensor(noise(2, 4, 6))
    GlobalCounters.reset()
    runner({"x": x})["y"].realize()
    assert GlobalCounters.kernel_count == 1


def test_a_size_may_come_of_float_arithmetic_on_an_initializer():
    text = """g (float[1, 2, h, w] x) => (float[1, 2, a, b] y) {
        sizes = Shape(x)
        floats = Cast<to=1>(sizes)
        scaled = Mul(floats, factors)
        whole = Floor(scaled)
        target = Cast<to=7>(whole)
        y = Resize<mode="linear">(x, , , target)
    }"""
    model = parse(text, factors=np.float32([1, 1, 1.5, 2.5]))
    assert not check(model, {"x": noise(1, 2, 5, 3)}, jit=True).weights


def test_an_input_that_decides_a_shape_is_an_array_under_jit():
    runner = OnnxRunner(
        parse("g (float[6] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }")
    )
    assert runner.host_inputs == {"to"}
    x = noise(6)
    fixed, free = TinyJit(lambda x: runner({"x": x, "to": [3, 2]})), TinyJit(runner)
    for _ in range(3):
        assert_array_equal(fixed(Tensor(x))["y"].numpy(), x.reshape(3, 2))
    inputs = {"x": Tensor(x), "to": Tensor([2, 3], dtype="int64")}
    assert free(inputs)["y"].shape == (2, 3)
    with pytest.raises(JitError, match=r"Reshape 'y' .* needs values from the device"):
        free(inputs)


def test_what_the_device_must_compute_anyway_keeps_its_weights_there():
    text = "g (float[4] x) => (y) { a = Relu(x) b = Mul(a, w) c = Add(b, v) y = NonZero(c) }"
    runner = check(parse(text, w=noise(4), v=np.float32([0, 0, 0, 1])), {"x": noise(4, seed=1)})
    assert set(runner.weights) == {"w", "v"} and not runner.host_inputs


def test_a_branch_follows_its_data_in_replays():
    text = """g (float[3] x) => (float[3] y) {
        total = ReduceSum<keepdims=0>(x)
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = a () => (float[3] p) { p = Mul(x, w) },
            else_branch = b () => (float[3] q) { q = Sub(x, total) }
        >
    }"""
    calls = [{"x": np.float32([sign * 9, i, 1])} for i in range(2) for sign in (1, -1)]
    check(parse(text, zero=np.float32(0), w=noise(3)), *calls, jit=True)


LOOP = """g (float[2] x, int64 count) => (float[2] last, float[n, 2] all) {
    last, all = Loop(count, yes, x) <body = b (int64 i, bool going, float[2] old)
            => (bool again, float[2] new, float[2] seen) {
        step = Cast<to=1>(i)
        grown = Mul(old, w)
        new = Add(grown, step)
        seen = Neg(new)
        %s
    }>
}"""


def test_a_loop_stops_at_its_count_or_its_condition():
    ending = "top = ReduceMax<keepdims=0>(new) \n again = Less(top, limit)"
    model = parse(LOOP % ending, yes=True, w=np.float32([1.1, 1.2]), limit=np.float32(900))
    check(model, *({"x": np.float32([1, 2]), "count": np.array(n)} for n in (0, 3, 2**62)), atol=0)


def test_a_counted_loop_is_captured_and_differentiated():
    model = parse(LOOP % "again = Identity(going)", yes=True, w=np.float32([2, 3]))
    runner = OnnxRunner(model)
    jitted = TinyJit(lambda x: runner({"x": x, "count": 4})["all"])
    for seed in range(3):
        inputs = {"x": noise(2, seed=seed), "count": np.array(4)}
        assert_allclose(jitted(Tensor(inputs["x"])).numpy(), peer(model, inputs)["all"], 1e-5)
    x = Tensor([1.0, 1.0], requires_grad=True)
    runner({"x": x, "count": 4})["last"].sum().backward()
    assert x.grad.tolist() == [2**4, 3**4]


def test_functions_nest_and_pass_attributes_on():
    text = """g (float[5] x) => (float[5] y) {
        first = local.Twice<slope=0.5>(x)
        y = local.Leak(first)
    }
    <domain: "local", opset_import: ["": 17, "local": 1]>
    Twice <slope> (a) => (c) {
        b = local.Leak<rate: float = @slope>(a)
        c = local.Leak<rate: float = @slope>(b)
    }
    <domain: "local", opset_import: ["": 17]>
    Leak <rate: float = 0.1> (a) => (b) { b = LeakyRelu<alpha: float = @rate>(a) }"""
    x = np.float32([-80, -40, 0, 1, 2])
    assert_allclose(OnnxRunner(parse(text))({"x": x})["y"].numpy(), [-2, -1, 0, 1, 2], 1e-6)


OLDER = [
    (9, "y = Slice<starts=[1, -3], ends=[99, -1], axes=[1, 3]>(x)"),
    (9, 'y = Upsample<mode="linear">(x, scales)'),
    (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)"),
    (9, "y, at = TopK<k=2, axis=2>(x)"),
    (10, "y = Resize(x, scales)"),
    (10, "y = Resize(x, smaller)"),
    (10, "y = Clip<min=-0.5, max=0.25>(x)"),
    (10, "y = Pad<pads=[0, 0, 1, 2, 0, 1, 0, 3], value=1.5>(x)"),
    (10, "y = Dropout<ratio=0.5>(x)"),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis=2>(x)"),
    (11, "a = Softmax<axis=2>(x) \n b = Transpose<perm=[0, 1, 3, 2]>(x) \n y = MatMul(a, b)"),
    (11, "a = Softmax<axis=3>(x) \n b = Transpose<perm=[0, 1, 3, 2]>(x) \n y = MatMul(a, b)"),
    (11, "a = Unsqueeze<axes=[-1, 0]>(x) \n y = Squeeze<axes=[0]>(a)"),
    (11, "a, y = Split<axis=3, split=[1, 4]>(x)"),
    (11, "y = ReduceSum<axes=[1, -1], keepdims=0>(x)"),
    (13, "y = ReduceMean<axes=[2]>(x)"),
    (7, "y = BatchNormalization<spatial=1>(x, three, three, three, three)"),
    (
        17,
        "s = SplitToSequence(x) \n t = SequenceErase(s) \n y = ConcatFromSequence<axis=1>(t)",
    ),
]


@pytest.mark.parametrize(("opset", "body"), OLDER)
def test_older_opsets_keep_their_meaning(opset, body):
    constants = {"scales": [1, 1, 2, 1.5], "smaller": [1, 1, 0.6, 0.6], "three": [1, 2, 3]}
    constants = {name: np.float32(x) for name, x in constants.items()}
    model = parse(f"g (float[2, 3, 4, 5] x) => (y) {{ {body} }}", opset, **constants)
    check(model, {"x": noise(2, 3, 4, 5)})


def test_before_opset_7_an_operand_lines_up_with_an_axis():
    text = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Add<broadcast=1, axis=1>(x, b) }"
    y = OnnxRunner(parse(text, 6, b=noise(3)))({"x": noise(2, 3, 4)})["y"]
    assert_array_equal(y.numpy(), noise(2, 3, 4) + noise(3)[:, None])


FOLDED = [
    "y = Div(a, b)",
    "y = Mod(a, b)",
    "y = Mod<fmod=1>(a, b)",
    "y = Pow(b, two)",
    "y = Max(a, b, two)",
    "y = ReduceProd<keepdims=0>(a)",
    "c = Less(a, b) \n y = Where(c, a, two)",
    "y = Slice(a, far, farther, zero, back)",
    "y = Range(two, minus, step)",
    "y = Tile(a, twice)",
    "c = ConstantOfShape<value = int64[1] {7}>(twice) \n y = Concat<axis=0>(c, a)",
]


@pytest.mark.parametrize("body", FOLDED)
def test_the_host_folds_constants_as_the_device_computes_them(body):
    pair = {"a": np.array([7, -7, 7, -2]), "b": np.array([2, 2, -2, -5])}
    constants = {"two": 2, "minus": -6, "step": -3, "twice": [2], "zero": [0], "back": [-1]}
    constants |= {"far": [-9], "farther": [-99]}
    check(parse(f"g () => (y) {{ {body} }}", **constants, **pair), {})
    check(parse(f"g (int64[4] a, int64[4] b) => (y) {{ {body} }}", **constants), pair)


class Branches(torch.nn.Module):
    """Has each way in which images with their channels last meet other operators."""

    def __init__(self):
        super().__init__()
        conv = torch.nn.Conv2d
        self.first, self.gate, self.side = (
            conv(3, 16, 3, padding=1),
            conv(16, 16, 1),
            conv(16, 8, 1),
        )
        self.main, self.last = conv(16, 8, 3, padding=1, groups=2), conv(24, 4, 3, 2)
        self.norm, self.memory = torch.nn.LayerNorm(4), torch.nn.LSTM(4, 3, bidirectional=True)

    def forward(self, x):
        x = torch.max_pool2d(torch.nn.functional.silu(self.first(x)), 2)
        x = x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        x = self.last(torch.cat([x, (self.main(x) + self.side(x)).relu()], 1))
        x = self.norm(x.flatten(2).transpose(1, 2))
        return self.memory((x @ x.transpose(1, 2)).softmax(-1) @ x)[0]


@pytest.mark.filterwarnings("ignore")
def test_results_and_gradients_are_those_of_the_exported_module():
    torch.manual_seed(0)
    module, x, file = Branches(), torch.randn(2, 3, 10, 10, requires_grad=True), io.BytesIO()
    torch.onnx.export(module, (x,), file, dynamo=False, input_names=["x"], output_names=["y"])
    (expected := module(x)).square().sum().backward()
    runner, given = OnnxRunner(file.getvalue()), Tensor(x.detach().numpy(), requires_grad=True)
    names = ["first.weight", "main.weight", "gate.bias", "norm.weight"]
    weights = [runner.weights[name].requires_grad_() for name in names]
    (y := runner({"x": given})["y"]).square().sum().backward()
    assert_allclose(y.numpy(), expected.detach(), atol=1e-5)
    for ours, theirs in zip([given, *weights], [x, *map(module.get_parameter, names)]):
        assert_allclose(ours.grad.numpy(), theirs.grad, atol=1e-3 * float(theirs.grad.abs().max()))


def test_an_optimizer_trains_the_weights_under_jit():
    runner, x = OnnxRunner(linear()), noise(32, 4)
    optimizer = nn.optim.SGD(list(runner.weights.values()), lr=0.5)

    @TinyJit
    @Tensor.train()
    def step(x, wanted):
        optimizer.zero_grad()
        (runner({"x": x})["y"] - wanted).square().mean().backward()
        optimizer.step()

    for _ in range(100):
        step(Tensor(x), Tensor(x @ noise(4, 3, seed=1) + 2))
    assert_allclose(runner.weights["w"].numpy(), noise(4, 3, seed=1), atol=1e-3)
    assert_allclose(runner({"x": 0 * x})["y"].numpy(), 2, atol=1e-3)


def test_writing_to_an_output_changes_no_weight_or_input():
    runner = OnnxRunner(
        parse("g (float[2] x) => (y, z) { y = Identity(w) z = Identity(x) }", w=noise(2))
    )
    for output in runner({"x": (x := Tensor([1.0, 2.0]))}).values():
        output.assign(0).realize()
    assert_array_equal(runner({"x": x})["y"].numpy(), noise(2))
    assert x.tolist() == [1, 2]


def test_an_initializer_that_is_also_an_input_is_a_default():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=noise(2))
    assert list(check(model, {"x": noise(2)}, {"x": noise(2), "w": noise(2, seed=1)}).inputs) == [
        "x"
    ]


def test_a_runner_stays_on_the_device_that_it_was_loaded_for():
    with Context(DEV="PYTHON"):
        runner = OnnxRunner(linear())
    y = runner({"x": Tensor(noise(2, 4))})["y"]
    assert y.device == "PYTHON"
    assert_allclose(y.numpy(), noise(2, 4) @ noise(4, 3) + noise(3), 1e-5)


def test_random_operators_have_the_distributions_that_they_name():
    text = """g (float[4000] x) => (a, b, c, d, mask) {
        a = RandomUniformLike<low=2.0, high=4.0>(x)
        b = RandomNormal<shape=[4000], mean=1.0, scale=3.0>()
        c = Bernoulli(x)
        d, mask = Dropout(x, ratio, yes)
    }"""
    Tensor.manual_seed(0)
    outputs = OnnxRunner(parse(text, ratio=np.float32(0.75), yes=True))({"x": [0.2] * 4000})
    a, b, c, d, mask = (x.numpy() for x in outputs.values())
    assert 2 <= a.min() < 2.01 and 3.99 < a.max() <= 4
    assert_allclose([b.mean(), b.std(), 10 * c.mean(), 10 * mask.mean()], [1, 3, 2, 2.5], atol=0.25)
    assert_allclose(d, 0.8 * mask)


def test_a_long_fourier_transform_is_factored():
    x = noise(2, 400, 2)
    y = OnnxRunner(parse("g (float[2, 400, 2] x) => (y) { y = DFT(x) }"))({"x": x})["y"].numpy()
    assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.fft(x[..., 0] + 1j * x[..., 1]), atol=1e-4)


def test_the_backend_runs_a_model_or_a_node():
    x, prepared = noise(2, 4), backend.prepare(linear())
    for given in (x, [x], {"x": x}):
        assert_allclose(prepared.run(given)["y"], x @ noise(4, 3) + noise(3), 1e-5)
    assert_array_equal(backend.run_model(linear(), [x])[0], prepared.run(x)[0])
    assert_array_equal(
        backend.run_node(onnx.helper.make_node("Mul", ["a", "a"], ["b"]), [x, x])[0], x * x
    )
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert backend.is_compatible(linear())
    assert not backend.is_compatible(parse("g (x) => (y) { y = Unheard(x) }"))


def test_opening_a_device_does_not_import_onnx():
    code = "import sys, tinycore_onnx.plugin; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
