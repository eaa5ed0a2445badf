"""PyTorch's tensors, modules and optimizers come back exactly, need no trust, and are read and changed by path."""

import io
import signal
import subprocess
import sys
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import pagestore
from pagestore import EnvironmentMismatchError, NotFoundError, UnsupportedValueError, UsageError
from pagestore.exchange import correction, files
from pagestore.pages.reader import PageReader
from pagestore.values import stand_ins

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run():
    with pagestore.open("memory://") as store:
        yield store.run("r")


def round_trip(run, state):
    checkpoint = run.save(state)
    loaded = checkpoint.load()
    assert not checkpoint.pickled
    assert pagestore.state_hash(loaded) == checkpoint.state_hash
    return loaded


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return bytes(torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).untyped_storage())


def assert_same(expected, actual):
    def facts(tensor):
        layout = tensor.stride() if tensor.layout is torch.strided else tensor.layout
        flags = tensor.requires_grad, tensor.is_leaf, tensor.is_conj(), tensor.is_neg(), tensor.is_inference()
        return type(tensor), tensor.dtype, tensor.shape, layout, flags, vars(tensor), bits(tensor)

    assert facts(expected) == facts(actual)
    assert (expected.grad is None) == (actual.grad is None)
    if expected.grad is not None:
        assert_same(expected.grad, actual.grad)


class Tagged(torch.Tensor):
    pass


def tensors():
    grid = torch.arange(24.0).reshape(2, 3, 4)
    learned = nn.Parameter(torch.ones(3))
    learned.grad, learned.note = torch.full([3], 0.5), "decay"
    with torch.inference_mode():
        inferred = torch.ones(2)
    with warnings.catch_warnings(action="ignore"):
        return {
            "transposed": grid.clone().permute(2, 0, 1),
            "gaps": grid.clone()[:, ::2, 1:],
            "expanded": torch.arange(3).expand(4, 3),
            "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "one pixel": torch.randn(8, 3, 1, 1).to(memory_format=torch.channels_last),
            "long": torch.randn(200, 100).bfloat16().T,
            "scalar": torch.tensor(-0.0, requires_grad=True),
            "empty": torch.empty(0, 3),
            "parameter": learned,
            "frozen": nn.Parameter(torch.ones(2), requires_grad=False),
            "subclass": grid.clone().as_subclass(Tagged),
            "inference": inferred,
            "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
            "negative": torch.randn(3, dtype=torch.complex64).conj().imag,
            "uncoalesced": torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], [4], requires_grad=True),
            "coalesced": torch.eye(3).to_sparse(),
            "csr": torch.eye(3).to_sparse_csr(),
            "bsc": torch.eye(4).to_sparse_bsc((2, 2)),
        }


def test_tensors_of_every_layout(run):
    state = tensors()
    loaded = round_trip(run, state)
    for name, tensor in state.items():
        assert_same(tensor, loaded[name])
    assert loaded["coalesced"].is_coalesced() and not loaded["uncoalesced"].is_coalesced()
    assert run.checkpoint().needs().packages == []


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_bit_of_every_dtype(run):
    dtypes = {each for each in vars(torch).values() if type(each) is torch.dtype and "q" not in str(each)}
    noise = torch.randint(256, [512], dtype=torch.uint8)
    state = {dtype: (noise % 2 if dtype is torch.bool else noise.clone()).view(dtype) for dtype in dtypes}
    for dtype, tensor in round_trip(run, state).items():
        assert tensor.dtype is dtype and torch.equal(tensor.view(torch.uint8), state[dtype].view(torch.uint8))


def test_small_values_and_generators(run):
    generator = torch.Generator().manual_seed(7)
    torch.rand(3, generator=generator)
    plain = [torch.Size([2, 3]), torch.device("cuda:1"), torch.channels_last, torch.sparse_csr, torch.default_generator]
    loaded = round_trip(run, [plain, generator, torch.empty(2, 3, device="meta").T])
    assert loaded[0] == plain and type(loaded[0][0]) is torch.Size and loaded[1].initial_seed() == 7
    assert torch.equal(torch.rand(3, generator=loaded[1]), torch.rand(3, generator=generator))
    assert loaded[2].is_meta and loaded[2].stride() == (1, 3)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_tensor_goes_through_its_hook_and_holds_no_pickle():
    tensor = torch.quantize_per_tensor(torch.randn(5), 0.1, 3, torch.qint8)
    with pagestore.open("memory://", trust=["torch"]) as store:
        assert torch.equal(round_trip(store.run("r"), tensor), tensor)
        assert "_load_from_bytes" not in str(store.run("r").checkpoint().summary(depth=9))


@pytest.mark.parametrize("length", [12, 120_000])
def test_tensors_that_share_storage_still_do(run, length):
    base = torch.zeros(length)
    state = {"row": base.view(3, -1)[1], "base": base, "alias": base.detach(), "bytes": base.view(torch.uint8)[1:]}
    loaded = round_trip(run, state)
    assert len({tensor.untyped_storage().data_ptr() for tensor in loaded.values()}) == 1
    assert loaded["row"].storage_offset() == length // 3 and loaded["base"].data_ptr() % 64 == 0
    loaded["row"] += 1
    assert loaded["base"].sum() == loaded["alias"].sum() == length // 3
    assert run.load()["base"].sum() == 0

    del state["base"], state["alias"]
    loaded = round_trip(run, state)
    loaded["row"] += 1
    assert loaded["bytes"].any()


def test_tensors_that_lie_side_by_side_in_a_storage_still_do(run):
    flat = torch.arange(12.0)
    for parts in flat.chunk(3), [flat[:2], flat[7::2]]:
        before, loaded = pagestore.state_hash(parts), round_trip(run, parts)
        assert len({part.untyped_storage().data_ptr() for part in loaded}) == 1
        for old, new in zip(parts, loaded, strict=True):
            assert_same(old, new)
            assert old.storage_offset() == new.storage_offset()
    flat[4] = -1
    assert pagestore.state_hash(parts) == before


@pytest.mark.parametrize("length", [12, 120_000])
def test_a_tensor_and_an_array_share_memory_whichever_came_first(run, length):
    array, tensor = np.zeros(length), torch.zeros(length)
    tensor.cells = np.zeros(length)
    state = [array, torch.from_numpy(array)[2:], tensor.numpy()[2:], tensor]
    loaded = round_trip(run, state)
    loaded = round_trip(run, [*loaded, torch.from_numpy(loaded[3].cells)])
    for at in (1, 3, 4):
        loaded[at] += at
    assert (loaded[0][:3].tolist(), loaded[2][0], loaded[3].cells[0]) == ([0, 0, 1], 3, 4)


@pytest.mark.parametrize("length", [12, 120_000])
def test_tensors_can_still_be_resized_after_a_save_and_after_a_load(run, length):
    tensor = torch.ones(length)
    for each in (round_trip(run, tensor), tensor):
        assert each.data_ptr() % 64 == 0 and each.resize_(2 * length)[:length].sum() == length


def test_a_large_tensor_is_not_copied(run):
    def numpys_peak(action):
        tracemalloc.start()
        action()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    tensor = torch.zeros(16 << 20)
    for state in tensor.chunk(2), tensor:
        for _ in range(2):  # These fill the store's cache, as they do for any array.
            run.save(state)
        assert numpys_peak(partial(run.save, state)) < tensor.nbytes / 2
    assert numpys_peak(run.load) < tensor.nbytes / 2  # It is read straight into PyTorch's memory.


def test_what_cannot_be_kept_is_refused_by_the_save(run):
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(UnsupportedValueError, match=r"state\['loss'\] is a tensor that is part of an autograd graph"):
        run.save({"loss": weight.sum()})
    weight.register_hook(abs)
    with pytest.raises(UnsupportedValueError, match="with hooks"):
        run.save(weight)
    with pytest.raises(UnsupportedValueError, match="state_dict"):
        run.save(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    assert run.step is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="the device must be absent")
def test_an_absent_device_is_an_error_unless_another_is_chosen(run):
    stored = stand_ins.stand_in_handler("converted", "torch.Tensor", ()).build(
        (np.ones(2, np.float32), False, None, {"device": "cuda:0"}, False)
    )
    run.save({"on the GPU": stored, "step": 3})
    assert run.load(path="step") == 3
    with pytest.raises(EnvironmentMismatchError, match="cuda:0"):
        run.load()
    with torch.device("cpu"):
        assert run.load()["on the GPU"].tolist() == [1, 1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 16)
        self.image = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.2))
        self.memory = nn.LSTM(16, 16)
        self.attend = nn.TransformerEncoderLayer(16, 2, 8)
        self.fc = nn.Linear(16, 10)
        self.fc.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.bfloat16), persistent=False)
        self.image.to(memory_format=torch.channels_last)

    def forward(self, words):
        self.calls += 1
        image = self.image(self.embed(words).view(-1, 4, 2, 2))
        return self.fc(self.attend(self.memory(image.reshape(-1, 16))[0]))


def start():
    torch.manual_seed(0)
    model = Net()
    parameters = list(model.parameters())
    optimizers = [
        torch.optim.AdamW(parameters[::3], amsgrad=True),
        torch.optim.SGD(parameters[1::3], 0.1, momentum=0.9),
        torch.optim.Adam(parameters[2::3], fused=True),
    ]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 9) for each in optimizers]
    return {"model": model, "optimizers": optimizers, "schedulers": schedulers, "data": torch.Generator(), "steps": 0}


def train(state):
    """Gradients add up over two steps, so they are part of the state."""
    words = torch.randint(10, [6], generator=state["data"])
    nn.functional.cross_entropy(state["model"](words), words.roll(1)).backward()
    state["steps"] += 1
    if state["steps"] % 2 == 0:
        for each in state["optimizers"] + state["schedulers"]:
            each.step()
        state["model"].zero_grad()


KILLED = f"""
import os, signal, sys
import pagestore
from {__name__} import start, train

run = pagestore.open(sys.argv[1]).run("r")
state, _ = run.resume(start)
for step in range(1, 5):
    train(state)
    with run.commit(step) as commit:
        commit.save(state)
        if step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_training_that_is_killed_and_resumed_equals_training_that_is_not(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "s"], cwd=ROOT, timeout=200)
    assert killed.returncode == -signal.SIGKILL
    straight = start()
    for _ in range(8):
        train(straight)
    with pagestore.open(tmp_path / "s") as store:
        resumed, step = store.run("r").resume(start)
    assert step == 3 and resumed["model"].fc.weight is resumed["model"].embed.weight
    for _ in range(5):
        train(resumed)
    for name, tensor in straight["model"].state_dict(keep_vars=True).items():
        assert_same(tensor, resumed["model"].state_dict(keep_vars=True)[name])
    assert pagestore.state_hash(resumed) == pagestore.state_hash(straight)


@pytest.mark.filterwarnings("error")
def test_a_model_and_its_optimizers_load_as_they_were(run):
    state = start()
    loaded = round_trip(run, state | {"weights": state["model"].state_dict()})
    for old, new in zip(state["model"].modules(), loaded["model"].modules(), strict=True):
        assert type(old) is type(new) and vars(old).keys() == vars(new).keys()
    assert loaded["weights"]._metadata == state["model"].state_dict()._metadata
    before = loaded["weights"]["fc.bias"].clone()
    for _ in range(2):
        train(loaded)  # A scheduler would warn if its optimizer no longer told it of each step.
    assert not torch.equal(loaded["weights"]["fc.bias"], before)
    assert torch.equal(loaded["weights"]["fc.bias"], loaded["model"].fc.bias)
    torch.save(loaded["model"], io.BytesIO())


def test_check_passes_a_training_loop():
    assert pagestore.check(start, train, steps=4).ok


class Logged(nn.Linear):
    pass


def test_a_buffer_can_be_left_out(run):
    layer = Logged(2, 2)
    layer.register_buffer("last", layer(torch.ones(2)))
    with pytest.raises(UnsupportedValueError, match=r"register\(Logged, omit=\['last'\]\)"):
        run.save(layer)
    pagestore.register(Logged, omit=["last"])
    assert run.save(layer).load().last is None


def silence(module, inputs, output):
    return output * 0


def test_a_forward_hook_and_its_handle():
    layer = nn.Linear(2, 2)
    with pagestore.open("memory://", trust=["torch"]) as store:
        layer, handle = round_trip(store.run("r"), [layer, layer.register_forward_hook(silence)])
    assert not layer(torch.ones(2)).any()
    handle.remove()
    assert layer(torch.ones(2)).all()


class Migrating(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state | {"migrated": True})


def test_a_modules_own_hook_is_honoured():
    with pagestore.open("memory://", trust=["torch", __name__]) as store:
        assert store.run("r").save(Migrating(2, 2)).load().migrated


def test_a_path_into_a_tensor_reads_only_its_pages(run, monkeypatch):
    model = nn.ModuleDict({"fc": nn.Linear(1024, 2048), "short": nn.Linear(64, 512).bfloat16()})
    run.save({"model": model, "optimizer": torch.optim.SGD(model.parameters()), "weights": model.state_dict()})
    sizes, read = [], PageReader.read
    monkeypatch.setattr(PageReader, "read", lambda *given: sizes.append(len((page := read(*given)).body)) or page)
    for name in model:
        for key in np.s_[3], np.s_[5, -1], np.s_[4:9:2, None, ..., 7]:
            for path in ("model", name, "weight", key), ("weights", f"{name}.weight", key):
                sizes.clear()
                part, expected = run.load(path=path), model[name].weight.detach()[key]
                assert (type(part), part.dtype) == (torch.Tensor, expected.dtype) and torch.equal(part, expected)
                assert 0 < sum(sizes) < 1.2 * 2**20 or not sizes
    assert torch.equal(run.load(path=("model", "fc", "bias", [1, 2])), model["fc"].bias[[1, 2]])
    assert list(run.series(("model", "fc", "bias", 5)).values()) == [model["fc"].bias[5]]
    with pytest.raises(NotFoundError):
        run.load(path=("model", "fc", "weight", 2048))


def test_diff_and_show_speak_of_parameters(run):
    model = nn.Sequential(nn.Linear(3, 2).bfloat16())
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.5)}
    nn.init.ones_(model[0].weight)
    model(torch.ones(3).bfloat16()).sum().backward()
    state["optimizer"].step()
    first = run.save(state)
    model[0].weight.data[1, 2] = 3
    model[0].bias.grad[0] = 0
    state["optimizer"].state[model[0].bias]["momentum_buffer"][1] = 9
    found = {each.path[1:]: each for each in pagestore.compare(first, run.save(state))}
    assert found.keys() >= {("0", "weight"), ("0", "bias", "grad")} and len(found) == 3
    assert (found["0", "weight"].first_cell, found["0", "weight"].after) == ((1, 2), "3.0")
    for difference in found.values():
        assert run.load(path=difference.path)[difference.first_cell] == float(difference.after)
    assert "weight: torch.Parameter array bfloat16 (2, 3)" in str(run.checkpoint().summary(depth=3))


def test_update_changes_a_parameter_in_place(run):
    model = nn.Linear(3, 2)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "counts": torch.zeros(2).int()}
    run.save(state)
    run.update({("model", "bias", "grad"): torch.ones(2)})
    model.bias.grad = torch.ones(2)
    changes = {("model", "weight", 1): np.ones(3), ("model", "bias", ...): 0.5, ("model", "training"): False}
    run.update(changes)
    run.update({("optimizer", "param_groups", 0, "lr"): 0.25})
    model.weight.data[1], model.bias.data[:], model.training = 1, 0.5, False
    state["optimizer"].param_groups[0]["lr"] = 0.25
    assert run.checkpoint().state_hash == pagestore.state_hash(state)
    with pytest.raises(UsageError, match="cannot hold"):
        run.update({("counts", 0): 0.5})


def test_a_patch_changes_a_parameter_in_place(run, tmp_path):
    model = nn.Linear(2, 2)
    run.save({"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    (tmp_path / "patch.toml").write_text('model = {bias = [1, 2], weight = {"1,0" = 3.0}}')
    correction.edit(run, tmp_path / "patch.toml")
    weight, bias = run.load()["optimizer"].param_groups[0]["params"]
    assert (type(bias), bias.tolist(), weight[1, 0]) == (nn.Parameter, [1, 2], 3)


def test_export(run, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).bfloat16())
    checkpoint = run.save({"model": model})
    files.export(checkpoint, tmp_path / "all.json")
    assert pagestore.state_hash(files.read_state(tmp_path / "all.json")) == checkpoint.state_hash
    files.export(run.save(model.state_dict()), tmp_path / "weights.npz")
    assert np.array_equal(np.load(tmp_path / "weights.npz")["0.weight"], model[0].weight.detach())


def double(module, inputs, output):
    return output * 2


def test_a_new_hook_does_not_replace_one_that_was_loaded(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    module = torch.nn.Identity()
    module.register_forward_hook(double)
    with pagestore.open("memory://") as store:
        checkpoint = store.run("r").save(module)
        torch.utils.hooks.RemovableHandle.next_id = 0  # as in a new process
        loaded = checkpoint.load()
    loaded.register_forward_hook(print).remove()
    assert loaded(torch.ones(1)) == 2
