"""`qk.load` on safetensors checkpoints. MLX's are in test_mlx.py."""

import codecs
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from files import write_checkpoint
from numerics import assert_within_bound, multiply, packed
from safetensors.torch import load_file, save_file

import qkernels as qk
from qkernels.readers import Unreachable, WeightFileError

CHECKPOINTS = Path(__file__).with_name("checkpoints")
WRITTEN = sorted(path.parent.name for path in CHECKPOINTS.glob("*/config.json"))


def edited(name, folder, config=(), **tensors):
    """A kept checkpoint with other settings, or with tensors changed by functions or removed."""
    parts = {k[6:]: v for k, v in load_file(CHECKPOINTS / name / "model.safetensors").items()}
    parts = {k: tensors.get(k, torch.clone)(v) for k, v in parts.items() if tensors.get(k, 1)}
    old = json.loads((CHECKPOINTS / name / "config.json").read_text())["quantization_config"]
    return qk.load(write_checkpoint(folder, parts, **old | dict(config)))


@pytest.mark.parametrize("name", WRITTEN)
def test_what_gptq_and_awq_tools_wrote(name, kernel):
    """Those of GPTQModel and AutoAWQ have zero points of 0."""
    weights = qk.load(CHECKPOINTS / name)
    assert set(weights) == {"layer.weight", "layer.expected"}
    w, x = packed(weights["layer.weight"], kernel), torch.randn(8, 64)
    assert weights.info("layer.weight").shape == w.shape
    assert torch.equal(w.dequantize().cpu(), weights["layer.expected"])
    assert_within_bound(multiply(x, w), x, w)


def nibbles(values, order=range(8)):
    """Packed along the last axis."""
    fields = values.unflatten(-1, (-1, 8))[..., list(order)].long()
    return (fields << torch.arange(0, 32, 4)).sum(-1).int()


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize(
    ("n", "k", "group", "shuffled"),
    [(1096, 4096, 128, True), (72, 576, 128, True), (64, 2048, -1, False), (64, 96, 16, False)],
)
def test_many_bands_a_short_last_group_and_one_group(tmp_path, method, n, k, group, shuffled):
    groups = torch.randperm(k) if shuffled and method == "gptq" else torch.arange(k)
    groups = groups // group if group > 0 else groups * 0
    codes, zeros = torch.randint(16, (k, n)), torch.randint(16, (groups.max() + 1, n))
    scales = torch.rand(zeros.shape).half()
    if method == "gptq":  # each zero point wraps on its own
        parts = {
            "qweight": nibbles(codes.T).T,
            "qzeros": nibbles(zeros - 1 & 15),
            "g_idx": groups.int(),
        }
    else:
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        parts = {"qweight": nibbles(codes, order), "qzeros": nibbles(zeros, order)}
    parts |= {"scales": scales}
    write_checkpoint(tmp_path, parts, quant_method=method, bits=4, group_size=group)
    w = qk.load(tmp_path)["layer.weight"]
    assert torch.equal(w.dequantize(), ((codes - zeros[groups]) * scales[groups].float()).T)
    assert n == 72 or w.nbytes <= 1.06 * sum(part.nbytes for part in parts.values())


@pytest.mark.parametrize("stored", [7, 8])
def test_a_symmetric_checkpoint_is_centred_whichever_format_it_names(tmp_path, stored):
    zeros = nibbles(torch.full((2, 32), stored))
    w = edited("autogptq-4", tmp_path, {"sym": True}, qzeros=lambda _: zeros)["layer.weight"]
    assert str(w.format) == "int4g32"


def test_older_tools_keep_their_settings_apart(tmp_path):
    shutil.copy(CHECKPOINTS / "autogptq-3/model.safetensors", tmp_path)
    with pytest.raises(WeightFileError, match=r"no config\.json"):
        qk.load(tmp_path)["layer.weight"]
    (tmp_path / "quantize_config.json").write_bytes(codecs.BOM_UTF8 + b'{"bits": 3}\r\n')
    weights = qk.load(tmp_path / "model.safetensors")
    assert torch.equal(weights.dequantize("layer.weight"), weights["layer.expected"])


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("autogptq-4", {"bits": 8}, {}, r"qzeros is \[2, 4\], but should be \[2, 8\]"),
        ("autogptq-4", {"checkpoint_format": "marlin"}, {}, "marlin layout"),
        ("autogptq-4", {"quant_method": "hqq"}, {}, "quantized with hqq"),
        ("autogptq-4", {}, {"qzeros": None}, r"layer\.qzeros is missing"),
        ("autogptq-4", {}, {"g_idx": torch.zeros_like}, "g_idx does not number"),
        ("autogptq-4", {}, {"g_idx": lambda g: g + 1}, "g_idx does not number"),
        ("autogptq-4", {}, {"qweight": lambda q: q[:4]}, "g_idx is"),
        ("autogptq-4", {}, {"scales": torch.Tensor.double}, "not torch.float64"),
        ("autogptq-3", {}, {"g_idx": None}, "g_idx is missing"),
        ("autoawq", {"group_size": 128}, {}, "group of 128"),
        ("autoawq", {"version": "GEMV"}, {}, "gemv layout"),
    ],
)
def test_a_bad_layer_is_named_and_costs_no_other(tmp_path, name, config, tensors, message):
    weights = edited(name, tmp_path, config, **tensors)
    with pytest.raises(WeightFileError, match=rf"{tmp_path.name}: layer\.weight: .*{message}"):
        weights["layer.weight"]
    assert weights["layer.expected"].shape == (32, 64)


@pytest.mark.parametrize(
    ("preset", "changes", "expected"),
    [
        ("W4A16", {}, "int4g128"),
        ("W4A16_ASYM", {}, "uint4g128"),
        ("W4A16_ASYM", {"num_bits": 3, "group_size": 32}, "uint3g32"),
        ("W4A16", {"num_bits": 1}, "uint1g128"),
        ("W8A16", {"strategy": "channel", "group_size": None}, "int8g256"),
        ("W8A8", {}, "int8g256"),
        ("W8A8", {"symmetric": False}, "uint8g256"),
        ("FP8", {}, "fp8g256"),
        ("FP8_DYNAMIC", {}, "fp8g256"),
        ("FP8_BLOCK", {}, "fp8g128"),
        ("NVFP4A16", {}, "nvfp4"),
        ("MXFP4A16", {}, "mxfp4"),
        ("MXFP8A16", {}, "mxfp8"),
    ],
)
def test_what_compressed_tensors_wrote(tmp_path, preset, changes, expected):
    ct = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import utils

    model = torch.nn.Sequential(torch.nn.Linear(512, 192), torch.nn.Linear(192, 8)).bfloat16()
    scheme = ct.quantization.preset_name_to_scheme(preset, ["0"])
    args = scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    ct.quantization.apply_quantization_config(
        model, ct.quantization.QuantizationConfig(config_groups={"group_0": scheme})
    )
    layer, overall = model[0], None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = utils.generate_gparam(*layer.weight.aminmax())
    reach = (torch.rand(layer.weight_scale.shape) * 0.03 + 0.02).bfloat16()
    scale, zero = utils.calculate_qparams(-reach, reach.flip(0), args, overall)
    layer.weight_scale.data, layer.weight_zero_point.data = scale.bfloat16(), zero
    layer.quantization_status = ct.quantization.QuantizationStatus.FROZEN

    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(str(tmp_path))
    stored = sum(t.nbytes for name, t in model.state_dict().items() if name.startswith("0.weight"))
    compressor.decompress_model(model)

    weights = qk.load(tmp_path)
    w = weights["0.weight"]
    assert str(w.format) == expected
    assert w.nbytes <= 1.06 * stored
    assert not [name for name in weights if "weight_" in name]
    assert torch.equal(weights["1.weight"], model[1].weight)
    # It decompresses in bfloat16.
    torch.testing.assert_close(w.dequantize(), layer.weight.float(), rtol=2**-7, atol=0)


def test_compressed_tensors_activation_order_of_older_releases(tmp_path):
    codes, groups, scales = (
        torch.randint(16, (40, 256)),
        torch.randperm(256) // 64,
        torch.rand(40, 4),
    )
    parts = {"weight_packed": nibbles(codes), "weight_shape": torch.tensor([40, 256])}
    parts |= {"weight_scale": scales, "weight_g_idx": groups.int()}
    schemes = {
        "a": {"weights": {"num_bits": 4, "group_size": 64}},
        "b": {"weights": {"num_bits": 8}},
    }
    config = {"quant_method": "compressed-tensors", "config_groups": schemes}
    w = qk.load(write_checkpoint(tmp_path, parts, **config))["layer.weight"]
    assert torch.equal(w.dequantize(), (codes - 8) * scales[:, groups])
    with pytest.raises(WeightFileError, match="weight_extra, which qkernels cannot apply"):
        qk.load(write_checkpoint(tmp_path, parts | {"weight_extra": scales}, **config))[
            "layer.weight"
        ]


def test_gpt_oss_experts_decode_as_in_transformers(tmp_path):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = (
        torch.randint(256, (3, 40, 2, 16)).byte(),
        torch.randint(115, 125, (3, 40, 2)).byte(),
    )
    write_checkpoint(tmp_path, {"up_blocks": blocks, "up_scales": scales}, quant_method="mxfp4")
    (w,) = qk.load(tmp_path).values()
    assert torch.equal(w.dequantize(), mxfp4.convert_moe_packed_tensors(blocks, scales).mT.float())


@pytest.fixture
def sharded(tmp_path):
    """A layer whose parts lie in different shards."""
    folder = shutil.copytree(CHECKPOINTS / "autoawq", tmp_path / "model")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    huggingface_hub.save_torch_state_dict(tensors, folder, max_shard_size=1100)
    save_file(tensors, folder / "consolidated.safetensors")  # as some publishers add
    return folder


def test_shards(sharded):
    index, shards = sharded / "model.safetensors.index.json", sorted(sharded.glob("model-*"))
    assert len(shards) > 2
    for place in (sharded, index):
        weights = qk.load(place)
        assert torch.equal(weights.dequantize("layer.weight"), weights["layer.expected"])
    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    with pytest.raises(WeightFileError, match=f"{shards[1].name} is truncated"):
        qk.load(sharded)
    save_file({"other": torch.ones(1)}, shards[1])
    with pytest.raises(WeightFileError, match=f"{shards[1].name} lacks layer"):
        qk.load(sharded)
    for remove in (shards[1], index):
        remove.unlink()
        with pytest.raises(WeightFileError, match=f"{shards[1].name} is missing"):
            qk.load(sharded)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"quantization_config": ', r"config\.json is not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("model.safetensors.index.json", "{}", "no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../x"}}', "outside its folder"),
    ],
)
def test_a_bad_json_file_is_named(sharded, name, content, message):
    (sharded / name).write_text(content)
    with pytest.raises(WeightFileError, match=message):
        qk.load(sharded)


def test_dense_tensors_of_any_shape_and_type(tmp_path):
    tensors = {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3), "ids": torch.arange(4)}
    tensors |= {"a.weight": torch.randn(2, 3, 4, 5).bfloat16(), "a.scales": torch.ones(3).bool()}
    save_file(tensors, tmp_path / "any name")
    torch.testing.assert_close(dict(qk.load(tmp_path / "any name")), tensors, rtol=0, atol=0)


def test_codes_that_pose_as_floats_are_not_taken_for_a_weight(tmp_path):
    parts = {"weight": torch.ones(16, 1).bfloat16(), "weight.absmax": torch.ones(1)}
    with pytest.raises(WeightFileError, match="quantized with bitsandbytes"):
        qk.load(write_checkpoint(tmp_path, parts, quant_method="bitsandbytes"))["layer.weight"]


def test_torchs_default_device_does_not_matter():
    with torch.device("meta"):
        weights = dict(qk.load(CHECKPOINTS / "gptqmodel-v1"))
    assert torch.equal(weights["layer.weight"].dequantize(), weights["layer.expected"])


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(Payload(), tmp_path / "pytorch_model.bin")
    for place in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(WeightFileError, match="can run code"):
            qk.load(place)
    with pytest.raises(WeightFileError, match="not a safetensors file"):
        qk.load((tmp_path / "pytorch_model.bin").rename(tmp_path / "model.safetensors"))
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    """A stand-in that serves `sharded` as owner/model, and records what it was asked for."""
    cache, asked = tmp_path / "cache", []
    (sharded / "pytorch_model.bin").touch()
    monkeypatch.chdir(tmp_path)

    def download(repo, revision, tqdm_class, **patterns):
        asked.append(repo)
        if repo != "owner/model":
            raise OSError("404")
        cache.mkdir(exist_ok=True)
        names = [path.name for path in sharded.iterdir()]
        for name in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            shutil.copy(sharded / name, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache, asked


def test_a_hub_id_downloads_only_the_weights(hub):
    assert str(qk.load("owner/model")["layer.weight"].format) == "uint4g32"
    assert not {"pytorch_model.bin", "consolidated.safetensors"} & {
        p.name for p in hub[0].iterdir()
    }
    assert "layer.weight" in qk.load("owner/model/consolidated.safetensors")
    for name in ("owner/other", "owner/model/absent.gguf"):
        with pytest.raises(Unreachable, match=name):
            qk.load(name)


@pytest.mark.parametrize("name", ["model/typo", "a/b.gguf", "./a/b", "/a/b", "a", Path("a/b")])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        qk.load(name)
    assert not hub[1]
