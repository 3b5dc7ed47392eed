"""Writing models with the formats' own packages."""

import json

import gguf
from safetensors.torch import save_file


def write_gguf(path, tensors, prepare=lambda writer: None, architecture="llama", **options):
    """`tensors` has (array, ggml type or None) by name."""
    writer = gguf.GGUFWriter(path, architecture, **options)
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


def edit_gguf(path, keys, tensors=(), architecture=None):
    """Adds keys, in which "*" is the architecture, and dense tensors. None takes a key out."""
    old = gguf.GGUFReader(path)
    name = old.fields["general.architecture"].contents()
    held = {k: f.contents() for k, f in old.fields.items() if not k.startswith(("GGUF", "general"))}
    held = {key.replace(f"{name}.", "*."): value for key, value in held.items()} | keys
    arrays = {t.name: (t.data.copy(), t.tensor_type) for t in old.tensors}
    del old

    def prepare(writer):
        kinds = {int: "uint32", float: "float32", bool: "bool", str: "string", list: "array"}
        for key, value in held.items():
            if value is not None:
                getattr(writer, f"add_{kinds[type(value)]}")(key.replace("*", writer.arch), value)

    more = {key: (tensor.numpy(), None) for key, tensor in dict(tensors).items()}
    write_gguf(path, arrays | more, prepare, architecture or name)
