"""Every pass of a layer has the options of its forward pass, and PyTorch's TF32 switch applies."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import fuselt
from pytorch.tensors import fused, only, under_a_mode, when_fused
from support import each, float32


@pytest.fixture
def passes(torch, monkeypatch):
    """The options of every pass that runs, under "forward" and "backward"."""
    from fuselt.torch import _layer

    seen = {"forward": [], "backward": []}

    def watched(name, function, settings, *args, **kwargs):
        seen[name].append(settings.options)
        return function(settings, *args, **kwargs)

    for name in seen:
        monkeypatch.setattr(_layer, name, partial(watched, name, getattr(_layer, name)))
    return seen


@pytest.fixture(params=["after the block", "in another thread", "in another block"])
def train(request):
    """Run a forward pass under some options, and its backward pass where they are not in force."""

    def run(forward, **changes):
        with fuselt.options(**changes) as options:
            loss = forward().sum()
            if request.param == "in another thread":
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(loss.backward).result()
        if request.param == "after the block":
            loss.backward()
        if request.param == "in another block":
            with fuselt.options(allow_split_k=False, sm_carveout=7):
                loss.backward()
        return options

    return run


def checkpointed(function, use_reentrant):
    from torch.utils.checkpoint import checkpoint

    return partial(checkpoint, function, use_reentrant=use_reentrant)


def assert_all_used(passes, options, forward_passes):
    assert passes == {"forward": [options] * forward_passes, "backward": [options]}
    for seen in passes.values():
        seen.clear()


@when_fused
def test_a_compiled_function_follows_the_options_of_each_call(device, compiled, passes, train):
    layer = partial(compiled(fused("gelu")), *device.layer())
    for changes in ({"sm_carveout": 2}, {}, {"tuning_cache": None}, {"sm_carveout": 2}):
        assert_all_used(passes, train(layer, **changes), 1)


@pytest.mark.slow
@only("numpy")
def test_inductor_s_cache_tells_options_apart(torch, device, compiled, passes, train):
    for sm_carveout in (2, 4):
        torch.compiler.reset()
        layer = partial(compiled(fused("gelu"), "inductor"), *device.layer())
        assert_all_used(passes, train(layer, sm_carveout=sm_carveout), 1)


@only("numpy")
def test_equal_options_do_not_recompile(torch, device, compiled):
    layer = partial(compiled(fused("gelu")), *device.layer())
    with fuselt.options(sm_carveout=2):
        layer()
    with fuselt.options(sm_carveout=2), torch.compiler.set_stance("fail_on_recompile"):
        layer()


@each("use_reentrant", [False, True])
@each("compiles", ["nothing", "the layer", "the checkpoint"])
@when_fused
def test_a_checkpoint_recomputes_with_them(
    device, compiled, passes, train, use_reentrant, compiles
):
    layer = compiled(fused("gelu")) if compiles == "the layer" else fused("gelu")
    inner = checkpointed(layer, use_reentrant)

    def block(x, weight, bias):
        return inner(x, weight, bias)

    outer = compiled(block) if compiles == "the checkpoint" else block
    for changes in ({"sm_carveout": 2}, {}):
        assert_all_used(passes, train(partial(outer, *device.layer()), **changes), 2)


@each("outer", [False, True])
@each("inner", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@only("numpy")
def test_nested_checkpoints_recompute_with_them(device, passes, train, outer, inner):
    def block(*operands):
        return checkpointed(fused("gelu"), inner)(*operands).sin()

    options = train(partial(checkpointed(block, outer), *device.layer()), sm_carveout=2)
    assert_all_used(passes, options, 3)


@each("use_reentrant", [False, True])
@only("numpy")
def test_a_block_inside_a_checkpoint_covers_only_its_own_calls(
    device, passes, train, use_reentrant
):
    def block(*operands):
        with fuselt.options(sm_carveout=4, batch_invariant=True):
            first = fused("gelu")(*operands)
        return first * fused("gelu")(*operands)

    train(partial(checkpointed(block, use_reentrant), *device.layer()), sm_carveout=2)
    seen = [(options.sm_carveout, options.batch_invariant) for options in passes["forward"]]
    assert seen == [(4, True), (2, False)] * 2


@each("use_reentrant", [False, True])
@only("numpy")
def test_each_checkpoint_keeps_its_own_even_if_the_defaults_change(device, passes, use_reentrant):
    layer, original = checkpointed(fused("gelu"), use_reentrant), fuselt.get_options().sm_carveout
    operands, losses = device.layer(), []
    try:
        for sm_carveout in (2, 4):
            fuselt.set_options(sm_carveout=sm_carveout)
            losses.append(layer(*operands).sum())
    finally:
        fuselt.set_options(sm_carveout=original)
    for loss in losses:
        loss.backward()
    assert [options.sm_carveout for options in passes["forward"]] == [2, 4, 2, 4]


@only("numpy")
def test_a_call_under_a_mode_keeps_them(device, passes, train):
    counted = under_a_mode(lambda: fused("gelu")(*device.layer()))
    assert_all_used(passes, train(counted, sm_carveout=2), 1)


@pytest.fixture(params=["allow_tf32", "fp32_precision", "set_float32_matmul_precision"])
def permit_tf32(torch, request):
    """A function that turns PyTorch's switch on, in each of its forms."""
    matmul = torch.backends.cuda.matmul
    backends = matmul, torch.backends.mkldnn.matmul
    original = [backend.fp32_precision for backend in backends]
    yield {
        "allow_tf32": partial(setattr, matmul, "allow_tf32", True),
        "fp32_precision": partial(setattr, matmul, "fp32_precision", "tf32"),
        "set_float32_matmul_precision": partial(torch.set_float32_matmul_precision, "high"),
    }[request.param]
    torch.set_float32_matmul_precision("highest")
    for backend, precision in zip(backends, original, strict=True):
        backend.fp32_precision = precision


def test_the_tf32_switch_changes_only_the_precision_of_float32(torch, permit_tf32):
    from fuselt._settings import current_settings
    from fuselt.torch._options import with_tf32_switch

    single, half = torch.ones(1), torch.ones(1, dtype=torch.float16)
    with fuselt.options(sm_carveout=2, fp32_precision="ieee"):
        settings = current_settings()
        assert with_tf32_switch(settings, (single.dtype, single.dtype)) is settings
        permit_tf32()
        assert with_tf32_switch(settings, (half.dtype, half.dtype)) is settings
        with fuselt.options(fp32_precision="tf32") as expected:
            assert with_tf32_switch(settings, (half.dtype, single.dtype)).options == expected


@each("is_compiled", [False, True])
@only("cuda")
def test_the_tf32_switch_gives_the_results_of_the_option(
    torch, device, compiled, permit_tf32, is_compiled
):
    x, weight, dy = (device.normal((1024, 1024), float32, seed) for seed in range(3))
    operands = x.requires_grad_(), weight.requires_grad_()
    layer = compiled(fused(None)) if is_compiled else fused(None)

    def results():
        y = layer(*operands)
        return [y, *torch.autograd.grad(y, operands, dy)]

    exact = results()
    with fuselt.options(fp32_precision="tf32"):
        expected, plan = results(), fuselt.explain(fuselt.torch.linear, *operands)
    permit_tf32()
    assert all(map(torch.equal, results(), expected))
    assert not any(map(torch.equal, exact, expected))
    assert fuselt.explain(fuselt.torch.linear, *operands).backend == plan.backend
