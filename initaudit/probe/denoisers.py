"""Inputs for a diffusion model, from the names in its ``forward`` and the sizes in its config."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from initaudit.probe.inputs import TOKENS, InputSpec

_TEXT_TOKENS, _FRAMES, _SIDE = 8, 2, 16
#: The settings under which diffusers gives the width of the text's features.
_TEXT_WIDTHS = "joint_attention_dim caption_channels text_dim text_embed_dim cross_attention_dim"


def _conditions(config: Mapping[str, Any], rows: int) -> Iterator[InputSpec]:
    text = next(filter(None, map(config.get, _TEXT_WIDTHS.split())), None)
    yield InputSpec((rows,), name="timestep")
    yield InputSpec((TOKENS, 3), name="img_ids", dtype="float32")
    yield InputSpec((_TEXT_TOKENS, 3), name="txt_ids", dtype="float32")
    if isinstance(text, int):
        yield InputSpec((rows, _TEXT_TOKENS, text), name="encoder_hidden_states")
    if isinstance(pooled := config.get("pooled_projection_dim"), int):
        yield InputSpec((rows, pooled), name="pooled_projections")
    if config.get("guidance_embeds"):
        yield InputSpec((rows,), name="guidance")
    if config.get("num_class_embeds") or (config.get("num_embeds_ada_norm") and not text):
        yield InputSpec((rows,), "int64", "class_labels")


def denoiser_inputs(
    arguments: Collection[str], config: Mapping[str, Any], rows: int
) -> list[tuple[InputSpec, ...]]:
    """For latents as an image, as tokens and as a video. Empty for any other model."""
    if "timestep" not in arguments or not isinstance(channels := config.get("in_channels"), int):
        return []
    conditions = [spec for spec in _conditions(config, rows) if spec.name in arguments]
    stated = config.get("sample_size")
    sides = dict.fromkeys([_SIDE, stated if isinstance(stated, int) else _SIDE])
    shapes: list[tuple[int, ...]] = [(rows, channels, side, side) for side in sides]
    shapes += [(rows, channels, _FRAMES, _SIDE, _SIDE), (rows, _FRAMES, channels, _SIDE, _SIDE)]
    shapes.insert(0 if "img_ids" in arguments else len(shapes), (rows, TOKENS, channels))
    return [(InputSpec(shape), *conditions) for shape in shapes]
