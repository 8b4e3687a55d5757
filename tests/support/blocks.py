"""Layers made of layers, and layers with weights of their own, as people write them."""

import keras
import numpy as np
from keras import layers, ops


class TransformerBlock(layers.Layer):
    """Normalises after each sum. It has no get_config and no **kwargs."""

    def __init__(self, embed_dim, num_heads, ff_dim, rate=0.1):
        super().__init__()
        self.att = layers.MultiHeadAttention(num_heads=num_heads, key_dim=embed_dim)
        self.ffn = keras.Sequential([layers.Dense(ff_dim, activation="relu"), layers.Dense(embed_dim)])
        self.norm_1, self.norm_2 = layers.LayerNormalization(), layers.LayerNormalization()
        self.dropout = layers.Dropout(rate)

    def call(self, x, training=None):
        x = self.norm_1(x + self.dropout(self.att(x, x), training=training))
        return self.norm_2(x + self.ffn(x))


class PreNormBlock(layers.Layer):
    """Makes its sublayers in build, and has a get_config."""

    def __init__(self, num_heads=4, ff_dim=16, head_dim=4, activation="gelu", **kwargs):
        super().__init__(**kwargs)
        self.num_heads, self.ff_dim, self.head_dim, self.activation = num_heads, ff_dim, head_dim, activation

    def build(self, shape):
        self.norm_1 = layers.LayerNormalization(name="norm_1")
        self.attention = layers.MultiHeadAttention(self.num_heads, self.head_dim, name="attention")
        self.norm_2 = layers.LayerNormalization(name="norm_2")
        self.up = layers.Dense(self.ff_dim, activation=self.activation, name="up")
        self.down = layers.Dense(shape[-1], name="down")

    def call(self, x, padding_mask=None):
        h = self.norm_1(x)
        x = x + self.attention(h, h, attention_mask=None if padding_mask is None else padding_mask[:, None, :])
        return x + self.down(self.up(self.norm_2(x)))

    def get_config(self):
        names = ("num_heads", "ff_dim", "head_dim", "activation")
        return super().get_config() | {name: getattr(self, name) for name in names}


class FusedAttention(layers.Layer):
    """One Dense gives queries, keys and values. With no head_dim, the heads share the width."""

    def __init__(self, width, num_heads, head_dim=None, by_head=False, **kwargs):
        super().__init__(**kwargs)
        self.num_heads, self.head_dim, self.by_head = num_heads, head_dim or width // num_heads, by_head
        self.qkv = layers.Dense(3 * num_heads * self.head_dim, name="qkv")
        self.out = layers.Dense(width, name="out")

    def call(self, x):
        rows, length = ops.shape(x)[:2]
        if self.by_head:
            q, k, v = ops.split(ops.reshape(self.qkv(x), (rows, length, self.num_heads, 3 * self.head_dim)), 3, -1)
        else:
            shape = (rows, length, self.num_heads, self.head_dim)
            q, k, v = (ops.reshape(each, shape) for each in ops.split(self.qkv(x), 3, axis=-1))
        scores = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k) / self.head_dim**0.5)
        mixed = ops.einsum("bhqk,bkhd->bqhd", scores, v)
        return x + self.out(ops.reshape(mixed, (rows, length, self.num_heads * self.head_dim)))


class GroupedAttention(layers.Layer):
    def __init__(self, width, query_heads, shared_heads, head_dim=4, **kwargs):
        super().__init__(**kwargs)
        self.query_heads, self.shared_heads, self.head_dim = query_heads, shared_heads, head_dim
        self.out = layers.Dense(width, use_bias=False, name="out")
        self.query = layers.Dense(query_heads * head_dim, name="query")
        self.key = layers.Dense(shared_heads * head_dim, name="key")
        self.value = layers.Dense(shared_heads * head_dim, name="value")

    def call(self, x):
        rows, length = ops.shape(x)[:2]

        def heads(projection, count):
            split = ops.reshape(projection(x), (rows, length, count, self.head_dim))
            return ops.repeat(split, self.query_heads // count, axis=2)

        q = heads(self.query, self.query_heads)
        k, v = heads(self.key, self.shared_heads), heads(self.value, self.shared_heads)
        scores = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k) / self.head_dim**0.5)
        mixed = ops.einsum("bhqk,bkhd->bqhd", scores, v)
        return x + self.out(ops.reshape(mixed, (rows, length, self.query_heads * self.head_dim)))


class GatedFeedForward(layers.Layer):
    """The gate is one half of a Dense, every other unit of one, or a Dense of its own."""

    def __init__(self, width, ff_dim, gate="half", **kwargs):
        super().__init__(**kwargs)
        self.ff_dim, self.kind = ff_dim, gate
        self.up = layers.Dense(ff_dim if gate == "own" else 2 * ff_dim, name="up")
        self.gate = layers.Dense(ff_dim, name="gate") if gate == "own" else None
        self.down = layers.Dense(width, name="down")

    def call(self, x):
        h = self.up(x)
        if self.kind == "own":
            return x + self.down(ops.silu(self.gate(x)) * h)
        if self.kind == "half":
            return x + self.down(h[..., : self.ff_dim] * ops.sigmoid(h[..., self.ff_dim :]))
        return x + self.down(h[..., ::2] * ops.silu(h[..., 1::2]))


class Encoder(layers.Layer):
    """Holds a list of blocks."""

    def __init__(self, num_layers=3, ff_dim=16, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [PreNormBlock(2, ff_dim, name=f"block_{at}") for at in range(num_layers)]

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class ResidualConvolutions(layers.Layer):
    def __init__(self, channels, hidden, kernel_size=3, **kwargs):
        super().__init__(**kwargs)
        self.first = layers.Conv2D(hidden, kernel_size, padding="same", use_bias=False)
        self.norm = layers.BatchNormalization()
        self.second = layers.Conv2D(channels, kernel_size, padding="same")

    def call(self, x, training=None):
        return x + self.second(ops.relu(self.norm(self.first(x), training=training)))


class ResidualRecurrence(layers.Layer):
    def __init__(self, units=4):
        super().__init__()
        self.both, self.out = layers.Bidirectional(layers.GRU(units, return_sequences=True)), layers.Dense(8)

    def call(self, x):
        return x + self.out(self.both(x))


class Linear(layers.Layer):
    def __init__(self, units=8, **kwargs):
        super().__init__(**kwargs)
        self.units = units

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], self.units), initializer="glorot_uniform", name="w")
        self.b = self.add_weight(shape=(self.units,), initializer="zeros", name="b")

    def call(self, x):
        return ops.relu(ops.matmul(x, self.w) + self.b)


class Adapter(layers.Layer):
    """Two products by hand, whose weights have no names and are made last one first."""

    def __init__(self, hidden=8, **kwargs):
        super().__init__(**kwargs)
        self.hidden = hidden

    def build(self, shape):
        self.down = self.add_weight(shape=(self.hidden, shape[-1]))
        self.shift = self.add_weight(shape=(shape[-1],), initializer="zeros")
        self.up = self.add_weight(shape=(shape[-1], self.hidden))
        self.bias = self.add_weight(shape=(self.hidden,), initializer="zeros")

    def call(self, x):
        return x + ops.matmul(ops.relu(ops.matmul(x, self.up) + self.bias), self.down) + self.shift


class Transposed(layers.Layer):
    def __init__(self, dense, **kwargs):
        super().__init__(**kwargs)
        self.dense = dense

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.dense.kernel))


def around(*blocks, shape=(6, 8), seed=0):
    """A model of the blocks, named block, block_2 and so on, with no weight at its default, and rows for it."""
    generator = np.random.default_rng(seed)
    x = inputs = keras.Input(shape, name="input")
    for at, block in enumerate(blocks, 1):
        block.name = "block" if at == 1 else f"block_{at}"
        x = block(x)
    model = keras.Model(inputs, layers.Dense(3, name="head")(x))
    for weight in model.weights:
        if weight.ndim < 2 or "bias" in weight.name:
            weight.assign(weight + generator.uniform(0, 0.3, weight.shape).astype("float32"))
    return model, generator.standard_normal((256, *shape)).astype("float32")
