"""Image models in a config.json: ViT and Swin."""

from perfmodel.readers.hf.keys import ModelKeys
from perfmodel.readers.hf.shape import MLP_RATIO, Shape, read_habits, read_sizes

_SWIGLU_SHARE = 2 / 3  # of the plain width, so that the weights stay the same


def _read_swin(keys: ModelKeys, shape: Shape) -> None:
    hidden, depths, heads = keys.needed("embed_dim"), keys.sizes("depths"), keys.sizes("num_heads")
    if not depths or len(depths) != len(heads):
        raise keys.bad("depths", keys.config.get("depths"), "one depth for each of num_heads")
    shape.update(
        layers=sum(depths),
        depths=depths,
        hidden=hidden,
        heads=heads[0],
        kv_heads=heads[0],
        head_dim=hidden // heads[0],
        ffn=int(keys.number("mlp_ratio", default=MLP_RATIO) * hidden),
        window=keys.side("window_size", shape["window"]),
    )


def read_image_model(keys: ModelKeys, shape: Shape) -> None:
    (_read_swin if shape["family"] == "swin" else read_sizes)(keys, shape)
    read_habits(keys, shape)
    for side in ("image_size", "patch_size"):
        shape[side] = keys.side(side, shape[side])
    if keys.flag("use_swiglu_ffn"):
        shape.update(gated_mlp=True, fused_gate_up=True, ffn=int(shape["ffn"] * _SWIGLU_SHARE))
