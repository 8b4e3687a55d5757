"""Models as Keras 2 built them, and weights that would show a mix-up."""

import numpy as np


def scramble(model, seed=0):
    random = np.random.default_rng(seed)
    for weight in model.weights:
        if hasattr(weight, "dtype") and weight.dtype.is_floating:
            value = random.uniform(-0.7, 0.7, weight.shape)
            weight.assign(np.abs(value) + 0.5 if "variance" in weight.name else value)
    for layer in model.submodules:
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
    return model


def inputs_for(model, rows=3):
    random = np.random.default_rng(1)
    arrays = []
    for tensor in model.inputs:
        shape = [tensor.shape[0] or rows, *(size or 4 for size in tensor.shape[1:])]
        whole = "int" in str(tensor.dtype) or "ids" in tensor.name
        arrays.append(random.integers(0, 5, shape).astype("int32") if whole else random.normal(size=shape).astype("f"))
    return arrays if len(arrays) > 1 else arrays[0]


def zoo(k, tf):
    """`{name: builder}`, for `k` = tf_keras."""
    L = k.layers

    def images():
        return k.Sequential(
            [
                L.Conv2D(4, 3, padding="same", input_shape=(8, 8, 2), kernel_regularizer="l2", name="stem/conv"),
                L.BatchNormalization(name="stem/bn"),
                L.LeakyReLU(0.1),
                L.DepthwiseConv2D(3, depth_multiplier=2, activation="relu6"),
                L.SeparableConv2D(3, 2, activation="hard_sigmoid", kernel_initializer="he_normal"),
                L.Conv2DTranspose(2, 3, strides=2, kernel_constraint=k.constraints.MaxNorm(3)),
                L.PReLU(shared_axes=[1, 2]),
                L.UpSampling2D(interpolation="bilinear"),
                L.SpatialDropout2D(0.1),
                L.AveragePooling2D(3, padding="same"),
                L.ThresholdedReLU(0.05),
                L.Activation("hard_sigmoid"),
                L.Flatten(data_format="channels_first"),
                L.Dense(3, activation=L.LeakyReLU(0.5), bias_initializer=k.initializers.Constant(0.1)),
                L.Softmax(),
            ]
        )

    def recurrent():
        old = {"recurrent_activation": "hard_sigmoid", "return_sequences": True}
        return k.Sequential(
            [
                L.Embedding(5, 3, input_length=4, mask_zero=True, name="ids"),
                L.Bidirectional(L.LSTM(3, **old)),
                L.GRU(3, reset_after=False, **old),
                L.GRU(3, activation="hard_sigmoid", return_sequences=True),
                L.SimpleRNN(3, activation="hard_sigmoid", return_sequences=True),
                L.TimeDistributed(L.Dense(3)),
                L.TimeDistributed(L.Activation("hard_sigmoid")),
                L.RNN([L.LSTMCell(3, recurrent_activation="hard_sigmoid"), L.GRUCell(2)]),
            ]
        )

    def translator():
        source, target = k.Input((4, 3)), k.Input((5, 3))
        _, *state = L.LSTM(4, return_state=True)(source)
        decoded = L.LSTM(4, return_sequences=True)(target, initial_state=state)
        both = L.Bidirectional(L.GRU(4, return_sequences=True), merge_mode="sum")(decoded, initial_state=state)
        attended = L.MultiHeadAttention(2, 2)(both, decoded)
        mixed = L.Attention(use_scale=True)([attended, both], use_causal_mask=True)
        return k.Model([source, target], [L.LayerNormalization()(mixed), state[0]])

    def masked():
        ids, steps = k.Input((4,), name="ids"), k.Input((4,), name="other_ids")
        gaps = L.Masking(3.0)(L.Reshape((4, 1))(steps))
        y = L.Concatenate()([L.Embedding(5, 3, mask_zero=True)(ids), gaps])
        y = L.Dropout(0.1)(L.LSTM(3, return_sequences=True)(y))
        attended = [L.MultiHeadAttention(1, 2)(y, y), L.Attention()([y, y])]
        return k.Model([ids, steps], [L.GRU(2)(y), *map(L.GlobalAveragePooling1D(), attended)])

    def nested():
        x = k.Input((3,))
        frozen = L.Dense(3, trainable=False)(L.BatchNormalization()(L.Dense(3)(x)))
        inner = k.Model(x, L.Dense(3)(frozen), name="inner")
        chain = k.Sequential([L.Dense(3), L.BatchNormalization(), L.Dense(3)], name="chain")
        started = k.Sequential([L.Dense(3, input_dim=3), k.Sequential([L.Dense(3)])], name="started")
        shared, a, b = L.Dense(3), k.Input((3,), name="a"), k.Input((3,), name="b")
        left, right = chain(inner(shared(a))), started(inner(shared(b)))
        return k.Model([a, b], [L.Subtract()([left, right]), inner(started(left))])

    def video():
        frame = k.Input((4, 4, 1))
        each = k.Model(frame, L.BatchNormalization()(L.Conv2D(2, 2, activation="hard_sigmoid")(frame)))
        return k.Sequential([L.TimeDistributed(each, input_shape=(3, 4, 4, 1)), L.ConvLSTM2D(2, 2)])

    def operations():
        x = k.Input((4, 6))
        y = L.Normalization()(x)
        y = 1.0 - tf.nn.relu(L.Dense(6)(y) * 2 + x) / tf.constant([1.0, 2, 3, 4, 5, 6])
        a, b = tf.split(y, [2, 4], axis=-1)
        y = tf.concat([tf.math.tanh(b), tf.exp(a), y[..., ::2], y[:, :, 0, None]], axis=-1)
        y = tf.matmul(tf.transpose(y, [0, 2, 1]), tf.clip_by_value(x, -1.0, 1.0))
        y = tf.reshape(tf.reduce_mean(y**2, axis=1, keepdims=True), [-1, 2, 3])
        return k.Model(x, tf.math.l2_normalize(tf.squeeze(tf.expand_dims(y, 1), 1), axis=-1))

    return {each.__name__: each for each in (images, recurrent, translator, masked, nested, video, operations)}
