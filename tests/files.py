"""Writing models with the formats' own packages."""

import json

import gguf
from safetensors.torch import save_file


def write_gguf(path, tensors, prepare=lambda writer: None, **options):
    """`tensors` has (array, ggml type or None) by name."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_checkpoint(folder, tensors, **config):
    """The tensors become those of a module named "layer"."""
    folder.mkdir(exist_ok=True)
    named = {f"layer.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder
