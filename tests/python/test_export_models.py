"""A BERT, a Llama and a ViT serve varied traffic, and their exports take all of it."""

import shutil
import subprocess
from operator import le

import pytest
import torch
from exported import call, check_export, export, ranges, serve, spans

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.needs_release("2.14")]

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32}
ENDS = ("min", "opt", "max")
TEXTS = [(3, 20), (1, 7), (1, 7), (8, 33), (2, 5), (3, 20), (1, 48)]


def text(batch, length, **more):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, length // 2 + 1 :] = 0
    return call(input_ids=torch.randint(3, 50, (batch, length)), attention_mask=mask, **more)


def bert_in_onnx(path):
    """Returns the model and its calls."""
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(vocab_size=50, **SIZES)).eval()
    calls = [text(*sizes) for sizes in TEXTS]
    serve(model, calls)
    shapes = check_export(model, calls[0], calls)
    assert spans(shapes["input_ids"]) == {0: (1, 8), 1: (5, 48)}
    assert shapes["input_ids"] == shapes["attention_mask"]
    torch.onnx.export(model, (), path, kwargs=calls[0][1], dynamic_shapes=shapes, verbose=False)
    return model, calls


@pytest.mark.slow
def test_bert_in_torch_export_onnx_runtime_and_polygraphy(tmp_path):
    import onnxruntime
    from polygraphy.backend.onnx import onnx_from_path
    from polygraphy.backend.onnx.util import get_input_metadata
    from polygraphy.tools.args.backend.trt.config import parse_profile_shapes

    path = str(tmp_path / "bert.onnx")
    model, calls = bert_in_onnx(path)
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for _, inputs in calls:
        hidden, _ = runtime.run(None, {name: it.numpy() for name, it in inputs.items()})
        torch.testing.assert_close(torch.tensor(hidden), model(**inputs)[0], atol=1e-4, rtol=1e-4)

    # Polygraphy's parser of --trt-min-shapes and its kin, with the file's inputs as its defaults.
    found, ours = get_input_metadata(onnx_from_path(path).graph), ranges("--profiles", "2")
    flags = [
        [[f"{it['name']}:{it[end]}" for it in profile["inputs"]] for profile in ours["profiles"]]
        for end in ENDS
    ]
    profiles = parse_profile_shapes(found, *flags)
    assert [list(it) for it in profiles] == [list(found)] * 2 == [list(calls[0][1])] * 2
    dtypes = {it["name"]: it["dtype"] for it in ours["profiles"][0]["inputs"]}
    assert dtypes == {name: it.dtype.name for name, it in found.items()}
    for sizes in TEXTS:
        ends = (it["input_ids"] for it in profiles)
        assert any(
            all(map(le, least, sizes)) and all(map(le, sizes, most)) for least, _, most in ends
        )
    expected = []
    for number, profile in enumerate(profiles):
        expected.append(f"--profile={number}")
        for at, end in enumerate(ENDS):
            inputs = {name: torch.ones(it[at], dtype=torch.long) for name, it in profile.items()}
            runtime.run(None, {name: it.numpy() for name, it in inputs.items()})
            specs = ("{}:{}x{}".format(name, *it.shape) for name, it in inputs.items())
            expected.append(f"--{end}Shapes={','.join(specs)}")
    assert export("--format=trtexec", "--headroom=0", "--profiles=2").stdout.split() == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_tensorrt_engine_takes_every_call(tmp_path):
    from polygraphy.backend import trt

    path = str(tmp_path / "bert.onnx")
    model, calls = bert_in_onnx(path)
    profile = trt.Profile()
    for it in ranges()["profiles"][0]["inputs"]:
        profile.add(it["name"], it["min"], it["opt"], it["max"])
    config = trt.CreateConfig(profiles=[profile])
    with trt.TrtRunner(trt.engine_from_network(trt.network_from_onnx_path(path), config)) as runner:
        for _, inputs in calls:
            hidden, _ = runner.infer({name: it.numpy() for name, it in inputs.items()}).values()
            torch.testing.assert_close(
                torch.tensor(hidden), model(**inputs)[0], atol=0.01, rtol=0.01
            )
    # TensorRT's wheels do not bring the command.
    if shutil.which("trtexec"):
        flags = export("--format", "trtexec", "--profiles", "2").stdout.split()
        subprocess.run(["trtexec", f"--onnx={path}", "--skipInference", *flags], check=True)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(vocab_size=50, pad_token_id=0, **SIZES)).eval()


@pytest.mark.slow
def test_llama():
    model, calls = llama(), [text(*sizes, use_cache=False) for sizes in [*TEXTS, (2, 1)]]
    serve(model, calls)
    shapes = check_export(model, calls[0], calls)
    assert spans(shapes["input_ids"]) == {0: (1, 8), 1: (1, 48)}
    assert shapes["input_ids"] == shapes["attention_mask"]


@pytest.mark.slow
def test_a_llama_that_generated_takes_its_prompts_and_warns_of_the_cached_steps(caplog):
    model = llama()
    model.forward = torch.compile(model.forward, backend="eager")
    for sizes in TEXTS[:3]:
        model.generate(**text(*sizes)[1], max_new_tokens=3, min_new_tokens=3, do_sample=False)
    del model.forward
    calls = [text(*sizes, use_cache=False) for sizes in TEXTS[:3]]
    check_export(model, calls[0], calls)
    assert "takes all of the job" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("sides", [[(32, 32)] * 4, [(48, 24), (40, 40), (64, 40), (16, 16)]])
def test_vit(sides, caplog):
    from transformers import ViTConfig, ViTModel

    model = ViTModel(ViTConfig(image_size=32, patch_size=8, **SIZES)).eval()
    more = {"interpolate_pos_encoding": True} if len(set(sides)) > 1 else {}
    calls = [
        call(torch.randn(n, 3, *it), **more) for n, it in zip((4, 1, 9, 2), sides, strict=True)
    ]
    serve(model, calls)
    shapes = check_export(model, calls[0], calls)
    expected = {0: (1, 9), 2: (16, 64), 3: (16, 40)} if more else {0: (1, 9)}
    assert spans(shapes["pixel_values"]) == expected and "no export" not in caplog.text
