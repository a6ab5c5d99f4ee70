"""Writes a model folder without the engine. safetensors' numpy interface has no BF16."""

import json
import struct

import numpy as np


def encode(values, storage):
    if storage == "BF16":
        return (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype("<f2" if storage == "F16" else "<f4").tobytes()


def write_safetensors(path, tensors, storage):
    header, body = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        start = len(body)
        body += encode(values, storage)
        header[name] = {"dtype": storage, "shape": values.shape, "data_offsets": [start, len(body)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def write_model(folder, variant, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(variant.config))
    if variant.shards == 1:
        write_safetensors(folder / "model.safetensors", weights, variant.storage)
        return
    weight_map = {}
    for shard in range(variant.shards):
        file = f"model-{shard + 1:05}-of-{variant.shards:05}.safetensors"
        names = sorted(weights)[shard :: variant.shards]
        write_safetensors(folder / file, {name: weights[name] for name in names}, variant.storage)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
