"""Every Backbone class of KerasHub at a tiny size, with random weights, for `backbones.py`.

An argument with no default gets the value that its name suggests. A class has an entry here only where that is not
enough. Where images or sound are optional, as for Gemma 3, it is built for text alone.
"""

import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from keras_hub import layers, models

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "support"))

import hub_models
from hub_models import IMAGE, SIDE, TOKENS, VOCABULARY

_BASES = (models.Backbone, models.FeaturePyramidBackbone)
CLASSES: dict[str, Any] = {
    each.__name__.removesuffix("Backbone"): each
    for each in vars(models).values()
    if isinstance(each, type) and issubclass(each, models.Backbone) and each not in _BASES
}
ROWS = 4

_BY_NAME: dict[str, Any] = {
    "vocab(ulary)?_size": VOCABULARY,
    "layer_types": ["full_attention"] * 3,
    "key_value_heads": 2,
    "heads": 2,
    "head_(dim|size)$": 8,
    "intermediate|mlp_dim|ffn_dim": 24,
    "layers": 3,
    "hidden_(dim|size)|embedding_dim|vision_dim|filter_dim": 16,
    "num_experts": 4,
    "top_k|num_query_tokens": 2,
    "patch_size": 8,
    "image_size": SIDE,
    "image_shape": IMAGE,
    "max_(position|sequence)": 32,
    "dropout|drop_path": 0.0,
    "epsilon": 1e-6,
    "theta": 10_000.0,
    "^use_|_bias": True,
}


def small(cls: Any, **given: Any) -> Any:
    init = next(each.__init__ for each in cls.__mro__ if len(inspect.signature(each.__init__).parameters) > 3)
    for name, parameter in list(inspect.signature(init).parameters.items())[1:]:
        is_needed = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if name not in given and (is_needed or name == "image_shape"):
            given[name] = next(value for pattern, value in _BY_NAME.items() if re.search(pattern, name))
    return cls(**given)


def _pyramid(side: int | None, stacks: int) -> Any:
    return hub_models.resnet(
        stackwise_num_filters=[64, *[8] * (stacks - 1)],
        stackwise_num_blocks=[1, 2, *[1] * (stacks - 2)],
        stackwise_num_strides=[1, *[2] * (stacks - 1)],
        image_shape=(side, side, 3),
    )


def _mit() -> dict[str, Any]:
    return {
        "layerwise_depths": [2, 2],
        "num_layers": 2,
        "layerwise_num_heads": [1, 2],
        "layerwise_sr_ratios": [2, 1],
        "layerwise_patch_sizes": [3, 3],
        "layerwise_strides": [2, 2],
        "hidden_dims": [8, 16],
    }


def _hgnet() -> dict[str, Any]:
    return {
        "depths": [1, 2],
        "embedding_size": 8,
        "hidden_sizes": [16, 32],
        "stem_channels": [3, 8, 8],
        "hidden_act": "relu",
        "stackwise_stage_filters": [[8, 8, 16, 1, 2, 3], [16, 8, 32, 2, 2, 3]],
        "apply_downsample": [False, True],
        "use_lightweight_conv_block": [False, True],
        "image_shape": (32, 32, 3),
    }


def _dfine() -> dict[str, Any]:
    return {
        "backbone": small(models.HGNetV2Backbone, **_hgnet()),
        "image_shape": (32, 32, 3),
        "anchor_image_size": (32, 32),
        "encoder_in_channels": [16, 32],
        "decoder_in_channels": [16, 16],
        "feat_strides": [4, 8],
        "num_feature_levels": 2,
        "encode_proj_layers": [1],
        "decoder_n_points": [2, 2],
        "num_labels": 3,
        "num_denoising": 0,
        "learn_initial_query": False,
        "num_queries": 4,
        "hidden_expansion": 1.0,
        "depth_multiplier": 0.5,
        "eval_idx": -1,
    }


def _mobilenet_v5() -> dict[str, Any]:
    each_block = {
        **{"block_types": "uir", "num_filters": 16, "strides": 1, "act_layers": "gelu", "exp_ratios": 2.0},
        **{"se_ratios": 0.0, "dw_kernel_sizes": 3, "dw_start_kernel_sizes": 3, "dw_end_kernel_sizes": 0},
        **{"exp_kernel_sizes": 3, "pw_kernel_sizes": 1, "num_heads": 2, "key_dims": 8, "value_dims": 8},
        **{"kv_strides": 1, "use_cpe": False},
    }
    stacks = {f"stackwise_{name}": [[value] * 3] for name, value in each_block.items()}
    return stacks | {"stackwise_num_blocks": [3], "use_msfa": False, "num_features": 16}


def _sam() -> dict[str, Any]:
    encoder = small(models.ViTDetBackbone, **_SPECIAL["ViTDet"]())
    return {
        "image_encoder": encoder,
        "prompt_encoder": layers.SAMPromptEncoder(
            hidden_size=16, image_embedding_size=(2, 2), input_image_size=(SIDE, SIDE), mask_in_channels=8
        ),
        "mask_decoder": small(layers.SAMMaskDecoder, embedding_dim=16, iou_head_hidden_dim=8),
    }


def _sam3() -> dict[str, Any]:
    vision = {"fpn_scale_factors": [4.0, 2.0, 1.0, 0.5], "pretrain_image_shape": IMAGE, "window_size": 2}
    return {
        "vision_encoder": small(layers.SAM3VisionEncoder, global_attn_indexes=[1], **vision),
        "text_encoder": small(layers.SAM3TextEncoder, max_sequence_length=TOKENS),
        "geometry_encoder": small(layers.SAM3GeometryEncoder, roi_size=2),
        "detr_encoder": small(layers.SAM3DetrEncoder),
        "detr_decoder": small(layers.SAM3DetrDecoder, num_queries=4),
        "mask_decoder": small(layers.SAM3MaskDecoder, num_upsampling_stages=3),
    }


def _stable_diffusion() -> dict[str, Any]:
    from keras_hub.src.models.vae.vae_backbone import VAEBackbone  # It has no public name.

    texts = {
        name: small(models.CLIPTextEncoder, intermediate_output_index=-2, name=name) for name in ("clip_l", "clip_g")
    }
    sizes = {"mmdit_patch_size": 2, "mmdit_position_size": 4, "mmdit_qk_norm": None}
    vae = VAEBackbone([32] * 4, [1] * 4, [32] * 4, [1] * 4, sampler_method="mode", name="vae")
    return {"vae": vae, "mmdit_dual_attention_indices": None, **sizes, **texts}


def _towers(vision: Any, text: Any) -> dict[str, Any]:
    return {"vision_encoder": small(vision), "text_encoder": small(text, max_sequence_length=TOKENS)}


_LINEAR_ATTENTION = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
}
_SPECIAL: dict[str, Callable[[], dict[str, Any]]] = {
    "Albert": lambda: {"num_groups": 3},
    "BASNet": lambda: {
        "image_encoder": _pyramid(None, 4),
        "num_classes": 1,
        "image_shape": (64, 64, 3),
    },
    "BLIP2": lambda: {
        "vision_encoder": small(models.BLIP2VisionEncoder, initializer_range=0.02),
        "qformer": small(models.BLIP2QFormer, cross_attention_frequency=1),
        "language_model": small(models.BLIP2CustomOPT),
    },
    "CSPNet": lambda: {
        **{"stem_filters": 8, "stem_kernel_size": 3, "stem_strides": 1, "stackwise_depth": [2, 2]},
        **{"stackwise_strides": [1, 2], "stackwise_num_filters": [8, 16], "block_type": "dark_block"},
        "stage_type": "csp",
        "expand_ratio": [2.0, 2.0],
    },
    "DFine": _dfine,
    "DeepLabV3": lambda: {
        "image_encoder": _pyramid(SIDE, 2),
        **{"spatial_pyramid_pooling_key": "P3", "low_level_feature_key": "P2", "upsampling_size": 2},
        **{"dilation_rates": [1, 2], "projection_filters": 4},
    },
    "DenseNet": lambda: {"stackwise_num_repeats": [2, 2], "growth_rate": 4},
    "DepthAnything": lambda: {
        "image_encoder": small(models.DINOV2Backbone, **_SPECIAL["DINOV2"](), apply_layernorm=True),
        **{"reassemble_factors": [4, 2], "neck_hidden_dims": [8, 8], "fusion_hidden_dim": 8, "head_in_index": -1},
        "feature_keys": ["stage1", "stage3"],
    },
    "DINOV2": lambda: {"position_embedding_shape": IMAGE},
    "EfficientNet": lambda: {
        **{"stackwise_kernel_sizes": [3, 3], "stackwise_num_repeats": [1, 3], "stackwise_strides": [1, 2]},
        **{"stackwise_input_filters": [8, 8], "stackwise_output_filters": [8, 16]},
        **{"stackwise_expansion_ratios": [1, 2], "stackwise_squeeze_and_excite_ratios": [0.25, 0.25]},
        **{"stackwise_width_coefficients": [1.0, 1.0], "stackwise_depth_coefficients": [1.0, 1.0]},
        **{"stackwise_block_types": ["fused", "unfused"], "input_shape": IMAGE, "num_features": 16},
    },
    "Flux": lambda: {
        **{"input_channels": 8, "mlp_ratio": 2.0, "depth": 2, "depth_single_blocks": 2, "axes_dim": [2, 2, 4]},
        **{"image_shape": (4, 8), "text_shape": (4, 8), "image_ids_shape": (4, 3), "text_ids_shape": (4, 3)},
        "y_shape": (8,),
    },
    "Gemma3n": lambda: {
        **{"pad_token_id": 0, "intermediate_size": [24] * 3, "hidden_activation": "gelu_approximate"},
        **{"sliding_window": 4, "altup_num_inputs": 2, "laurel_rank": 2},
    },
    "HGNetV2": _hgnet,
    "MetaCLIP2": lambda: _towers(models.MetaCLIP2VisionEncoder, models.MetaCLIP2TextEncoder) | {"projection_dim": 8},
    "MiT": _mit,
    "MobileNetV5": _mobilenet_v5,
    "PaliGemma": lambda: {"vit_intermediate_dim": 24},
    "PARSeq": lambda: {"image_encoder": hub_models.vit(use_class_token=False), "max_label_length": TOKENS - 1},
    "Qwen3_5": lambda: _LINEAR_ATTENTION,
    "Qwen3_5Moe": lambda: _LINEAR_ATTENTION,
    "RetinaNet": lambda: {"image_encoder": _pyramid(32, 4), "min_level": 3, "max_level": 5, "image_shape": (32, 32, 3)},
    "RWKV7": lambda: {"gate_lora": 4, "mv_lora": 4, "aaa_lora": 4, "decay_lora": 4},
    "SAM": _sam,
    "SAM3PromptableConcept": _sam3,
    "SegFormer": lambda: {"image_encoder": small(models.MiTBackbone, **_mit()), "projection_filters": 8},
    "SigLIP": lambda: _towers(models.SigLIPVisionEncoder, models.SigLIPTextEncoder),
    "SigLIPTextEncoder": lambda: {"max_sequence_length": TOKENS},
    "SmolLM3": lambda: {"rope_layer_enabled_list": [True] * 3, "partial_rotary_factor": 1.0},
    "StableDiffusion3": _stable_diffusion,
    "SwinTransformer": lambda: {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2},
    "VGG": lambda: {"stackwise_num_repeats": [3, 3], "stackwise_num_filters": [8, 12]},
    "VideoPrism": lambda: {"num_frames": 2},
    "ViTDet": lambda: {
        **{"global_attention_layer_indices": [1], "patch_size": 8, "num_output_channels": 16, "window_size": 2},
    },
    "Xception": lambda: {
        "stackwise_conv_filters": [[8, 8], [12, 12], [12, 12], [12, 12], [16, 16]],
        "stackwise_pooling": [False, True, False, False, False],
    },
}
_SHAPES = {
    "Moonshine": {"encoder_input_values": (2048, 1), "encoder_padding_mask": (2048,)},
    "SAM": {"points": (2, 2), "labels": (2,), "boxes": (1, 2, 2), "masks": (1, 8, 8, 1)},
    "SAM3PromptableConcept": {"boxes": (2, 5), "box_labels": (2,)},
}
"""Of inputs whose sizes the model leaves open, but that cannot be just any."""


def build(name: str) -> tuple[Any, Any]:
    """The model, and inputs for it."""
    given = _SPECIAL.get(name, dict)()
    model = hub_models.BACKBONES.get(name.lower(), lambda: small(CLASSES[name], **given))()
    rows = 1 if name == "SAM3PromptableConcept" else ROWS  # Its masks broadcast for one row only.
    x = hub_models.inputs_for(model, rows)
    for key, shape in _SHAPES.get(name, {}).items():
        is_flag = "mask" in key or "labels" in key
        values = np.ones((rows, *shape)) if is_flag else np.random.default_rng(0).uniform(0, 1, (rows, *shape))
        x[key] = values.astype(x[key].dtype)
    return model, x
