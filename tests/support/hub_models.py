"""Tiny KerasHub models with random weights, and inputs that fit them. Nothing is downloaded."""

import string

import keras
import numpy as np
from keras_hub import layers, models

VOCABULARY, TOKENS, SIDE = 64, 8, 16
STACK = {"num_layers": 3, "hidden_dim": 16, "intermediate_dim": 24}
TEXT = {"vocabulary_size": VOCABULARY, **STACK}
IMAGE = (SIDE, SIDE, 3)

SENTENCES = ["a good film", "a bad film", "so good", "not good at all", "bad", "a fine cast", "so dull", "all good"]
SENTIMENTS = np.array([1, 0, 1, 0, 0, 1, 0, 1])


def gpt2(**settings):
    return models.GPT2Backbone(**TEXT | {"num_heads": 4, "max_sequence_length": 16} | settings)


def llama(**settings):
    return models.LlamaBackbone(**TEXT | {"num_query_heads": 4, "num_key_value_heads": 2} | settings)


def gemma(**settings):
    return models.GemmaBackbone(**TEXT | {"num_query_heads": 4, "num_key_value_heads": 2, "head_dim": 6} | settings)


def qwen(**settings):
    return models.QwenBackbone(**TEXT | {"num_query_heads": 4, "num_key_value_heads": 2} | settings)


def bert(**settings):
    return models.BertBackbone(**TEXT | {"num_heads": 4, "max_sequence_length": 16} | settings)


def distilbert(**settings):
    return models.DistilBertBackbone(**TEXT | {"num_heads": 4, "max_sequence_length": 16} | settings)


def t5(**settings):
    return models.T5Backbone(**TEXT | {"num_heads": 4} | settings)


def whisper(**settings):
    lengths = {"max_encoder_sequence_length": 2 * TOKENS, "max_decoder_sequence_length": 16}
    return models.WhisperBackbone(**TEXT | {"num_heads": 4, "num_mels": 10} | lengths | settings)


def vit(**settings):
    sizes = {"image_shape": IMAGE, "patch_size": 8, "num_layers": 3, "num_heads": 4, "hidden_dim": 16, "mlp_dim": 24}
    return models.ViTBackbone(**sizes | settings)


def resnet(**settings):
    sizes = {
        "input_conv_filters": [64],
        "input_conv_kernel_sizes": [3],
        "stackwise_num_filters": [64, 12],  # The class insists on 64 first.
        "stackwise_num_blocks": [2, 2],
        "stackwise_num_strides": [1, 2],
        "block_type": "basic_block",
        "image_shape": IMAGE,
    }
    return models.ResNetBackbone(**sizes | settings)


def mobilenet(**settings):
    sizes = {
        "stackwise_num_blocks": [3],
        "stackwise_expansion": [[24, 24, 24]],
        "stackwise_num_filters": [[16, 16, 16]],
        "stackwise_kernel_size": [[3, 3, 3]],
        "stackwise_num_strides": [[2, 1, 1]],
        "stackwise_se_ratio": [[None, None, 0.25]],
        "stackwise_activation": [["relu", "relu", "hard_swish"]],
        "stackwise_padding": [[1, 1, 1]],
        "input_num_filters": 8,
        "depthwise_filters": 8,
        "depthwise_stride": 1,
        "depthwise_residual": False,
        "last_layer_filter": 16,
        "output_num_filters": 16,
        "image_shape": IMAGE,
    }
    return models.MobileNetBackbone(**sizes | settings)


def clip(**settings):
    """The settings are those of both encoders."""
    sizes = STACK | {"num_heads": 4} | settings
    vision = models.CLIPVisionEncoder(patch_size=8, image_shape=IMAGE, **sizes)
    text = models.CLIPTextEncoder(VOCABULARY, sizes["hidden_dim"], max_sequence_length=TOKENS, **sizes)
    return models.CLIPBackbone(vision, text, projection_dim=8)


BACKBONES = {
    each.__name__: each
    for each in (gpt2, llama, gemma, qwen, bert, distilbert, t5, whisper, vit, resnet, mobilenet, clip)
}


def inputs_for(model, rows=4, seed=0):
    """Random inputs, in the form that the model takes them after any preprocessor."""
    random = np.random.default_rng(seed)

    def fitting(port):
        is_float = "float" in port.dtype
        unknown = SIDE if is_float else TOKENS
        shape = (rows, *(unknown if size is None else size for size in port.shape[1:]))
        if "mask" in port.name:
            return np.ones(shape, port.dtype)
        if is_float:
            return random.normal(size=shape).astype(port.dtype)
        return random.integers(0, 2 if "segment" in port.name else VOCABULARY, shape).astype(port.dtype)

    return keras.tree.map_structure(fitting, model.input)


def photos(rows=8, seed=0):
    """Raw images, of another size and range than the models take, and their classes."""
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (rows, 20, 24, 3)).astype("uint8"), np.arange(rows) % 3


def causal_lm(**settings):
    """GPT-2 on lower-case text, mostly letter by letter. The settings are the backbone's."""
    merges = ["Ġ a", "o o", "i l"]
    tokens = ["<|endoftext|>", "Ġ", *string.ascii_lowercase, *(each.replace(" ", "") for each in merges)]
    tokens += [f"Ġ{letter}" for letter in string.ascii_lowercase[1:]] + list(".,!?'-:;")
    tokenizer = models.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, merges)
    preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=12)
    return models.GPT2CausalLM(gpt2(**settings), preprocessor)


def text_classifier(**settings):
    """BERT, for `SENTENCES` and `SENTIMENTS`. The settings are the backbone's."""
    words = sorted({word for sentence in SENTENCES for word in sentence.split()})
    tokenizer = models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=TOKENS)
    return models.BertTextClassifier(bert(**settings), num_classes=2, preprocessor=preprocessor)


def image_classifier(**settings):
    """ResNet, for `photos()`. The settings are the backbone's."""
    converter = layers.ResNetImageConverter(image_size=(SIDE, SIDE), scale=1 / 127.5, offset=-1.0)
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    return models.ResNetImageClassifier(resnet(**settings), num_classes=3, preprocessor=preprocessor)
