"""A compiled module behaves like one imported from a file."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch

import archdsl

SMALL = {
    "pyramidnet_a48": {"depth": 8, "alpha": 9},
    "densenet_bc100_k12": {"depth": 16, "growth": 4},
    "resnet50": {"blocks": [1, 1, 1, 1], "classes": 10, "input": "3x64x64"},
}


@pytest.fixture(scope="module", params=SMALL)
def net(request):
    return archdsl.load(request.param, **SMALL[request.param])


def batch(net, size=2):
    return torch.randn(size, *net.input_shape)


def test_a_deep_copy_is_equal_and_separate(net):
    model, x = net.to_torch().eval(), batch(net)
    twin = copy.deepcopy(model)
    assert type(twin) is type(model)
    torch.testing.assert_close(twin(x), model(x))
    assert {p.data_ptr() for p in twin.parameters()}.isdisjoint(
        p.data_ptr() for p in model.parameters()
    )


def test_saved_models_and_written_files_work_in_a_fresh_process(tmp_path):
    cases = []
    for name, arguments in SMALL.items():
        net = archdsl.load(name, **arguments)
        model, x = net.to_torch().eval(), batch(net)
        (tmp_path / f"{name}.py").write_text(net.source())
        torch.save(model, tmp_path / f"{name}.pt")
        cases.append((name, net.name, model.state_dict(), x, model(x).detach()))
    torch.save(cases, tmp_path / "cases.pt")
    script = """if True:
        import sys, torch
        cases = torch.load("cases.pt")
        sys.modules["archdsl"] = None
        for name, title, state, x, y in cases:
            model = getattr(__import__(name), title)()
            model.load_state_dict(state)
            torch.testing.assert_close(model.eval()(x), y)
        del sys.modules["archdsl"]
        for name, _, _, x, y in cases:
            torch.testing.assert_close(torch.load(name + ".pt", weights_only=False)(x), y)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_it_runs_the_source_that_compile_writes(net):
    assert inspect.getsource(sys.modules[type(net.to_torch()).__module__]) == net.source()
    assert f"class {net.name}(" in inspect.getsource(type(net.to_torch()))


def test_it_compiles_whole_and_exports(net):
    model, x = net.to_torch(), batch(net)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-3)
    assert len(graphs) == 1
    exported = torch.export.export(
        model.eval(), (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    x = batch(net, 3)
    torch.testing.assert_close(exported.module()(x), model(x), atol=1e-4, rtol=1e-3)


def test_it_follows_dtype_device_autocast_and_sizes(net):
    model = net.to_torch()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(batch(net)).dtype == torch.bfloat16
    assert model.double()(batch(net).double()).dtype == torch.double
    for size, rows, columns in [(1, 33, 47), (5, 40, 35)]:
        assert model(torch.randn(size, 3, rows, columns).double()).shape == (size, 10)
    assert model.to("meta")(batch(net).double().to("meta")).is_meta


def test_a_subclass_copies_as_itself(net):
    class Mine(type(net.to_torch())):
        pass

    assert type(copy.deepcopy(Mine())) is Mine


def test_a_module_too_large_to_build_is_refused():
    with pytest.raises(archdsl.ArchError, match="limit of 4,000,000,000"):
        archdsl.parse("network N {\ninput 99999\nlinear(99999)\n}").to_torch()


def test_a_transformers_stages_are_a_backbone():
    backbone = archdsl.load("swin_t").backbone()
    assert backbone.output_shape == ((56, 56, 96), (28, 28, 192), (14, 14, 384), (7, 7, 768))
