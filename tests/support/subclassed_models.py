"""Subclassed models as people write them, with and without `get_config` and `**kwargs`.

`subclassed(name)` gives one, built and compiled, with a few rows of data. `WIRED` has those whose `call` wires layers
together, and `UNWIRED` those whose `call` cannot be followed.
"""

import keras
import numpy as np
from keras import layers, ops

LOSS = "sparse_categorical_crossentropy"
_RANDOM = np.random.default_rng(0)
ROWS = _RANDOM.normal(size=(16, 6)).astype("float32")
IMAGES = _RANDOM.normal(size=(16, 6, 6, 2)).astype("float32")
TOKENS = _RANDOM.integers(1, 20, size=(16, 5)).astype("int32") * (np.arange(5) < 3 + np.arange(16)[:, None] % 3)
LABELS = np.arange(16) % 3


class Classifier(keras.Model):
    """No `get_config` and no `**kwargs`. It hands `training` on."""

    def __init__(self, width=8, classes=3):
        super().__init__()
        self.dense1 = layers.Dense(width, activation="relu", name="hidden")
        self.dropout = layers.Dropout(0.25, seed=1, name="drop")
        self.dense2 = layers.Dense(classes, activation="softmax", name="out")

    def call(self, inputs, training=False):
        x = self.dense1(inputs)
        x = self.dropout(x, training=training)
        return self.dense2(x)

    def classes_of(self, x):
        return ops.argmax(self(x), axis=-1)


class Stack(keras.Model):
    """A loop over a list, with operators and `keras.ops`. It has `get_config` and `**kwargs`."""

    def __init__(self, depth=3, width=8, **kwargs):
        super().__init__(**kwargs)
        self.depth, self.width = depth, width
        self.stem = layers.Dense(width, name="stem")
        self.blocks = [layers.Dense(width, name=f"block_{number}") for number in range(depth)]
        self.head = layers.Dense(3, name="out")

    def call(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + 0.5 * ops.relu(block(x))
        return ops.softmax(self.head(x))

    def get_config(self):
        return {**super().get_config(), "depth": self.depth, "width": self.width}


class ResidualBlock(keras.Model):
    def __init__(self, filters, **kwargs):
        super().__init__(**kwargs)
        self.conv_a = layers.Conv2D(filters, 1, name="conv_a")
        self.norm = layers.BatchNormalization(name="norm")
        self.conv_b = layers.Conv2D(filters, 3, padding="same", name="conv_b")

    def call(self, inputs, training=False):
        x = ops.relu(self.norm(self.conv_a(inputs), training=training))
        return ops.relu(self.conv_b(x) + inputs)


class SmallResNet(keras.Model):
    """Subclassed models inside one. `**kwargs`, and no `get_config`."""

    def __init__(self, filters=4, **kwargs):
        super().__init__(**kwargs)
        self.stem = layers.Conv2D(filters, 3, name="stem")
        self.first = ResidualBlock(filters, name="first")
        self.second = ResidualBlock(filters, name="second")
        self.pool = layers.GlobalAveragePooling2D(name="pool")
        self.head = layers.Dense(3, activation="softmax", name="out")

    def call(self, images):
        return self.head(self.pool(self.second(self.first(self.stem(images)))))


class Tickets(keras.Model):
    """A dict in and a dict out. It has `get_config`, and no `**kwargs`."""

    def __init__(self, departments=3):
        super().__init__(name="tickets")
        self.departments = departments
        self.embed = layers.Embedding(20, 4, mask_zero=True, name="embed")
        self.read = layers.GlobalAveragePooling1D(name="read")
        self.join = layers.Concatenate(name="join")
        self.mix = layers.Dense(8, activation="relu", name="hidden")
        self.score = layers.Dense(1, name="score")
        self.route = layers.Dense(departments, activation="softmax", name="out")

    def call(self, inputs):
        features = self.mix(self.join([self.read(self.embed(inputs["words"])), inputs["tags"]]))
        return {"department": self.route(features), "priority": self.score(features)}

    def get_config(self):
        return {"departments": self.departments}


class OwnLoss(keras.Model):
    """Its own `compute_loss`, metric and weight, which `call` does not use."""

    def __init__(self, penalty=0.1, **kwargs):
        super().__init__(**kwargs)
        self.penalty = penalty
        self.hidden = layers.Dense(8, activation="tanh", name="hidden")
        self.head = layers.Dense(3, activation="softmax", name="out")
        self.log_scale = self.add_weight(shape=(), initializer="ones", name="log_scale")
        self.size = keras.metrics.Mean(name="size")

    def call(self, x):
        return self.head(self.hidden(x))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        size = ops.sum(ops.square(self.hidden.kernel))
        self.size.update_state(size)
        loss = ops.mean(keras.losses.sparse_categorical_crossentropy(y, y_pred))
        return loss * ops.exp(-self.log_scale) + self.log_scale + self.penalty * size

    def get_config(self):
        return {**super().get_config(), "penalty": self.penalty}


class OwnSteps(keras.Model):
    """Its own `train_step` and `test_step`, which call the model. They need TensorFlow."""

    def __init__(self):
        super().__init__()
        self.hidden = layers.Dense(8, activation="relu", name="hidden")
        self.head = layers.Dense(3, activation="softmax", name="out")
        self.loss_tracker = keras.metrics.Mean(name="loss")
        self.confidence = keras.metrics.Mean(name="confidence")

    @property
    def metrics(self):
        return [self.loss_tracker, self.confidence]

    def call(self, x):
        return self.head(self.hidden(x))

    def train_step(self, data):
        import tensorflow as tf

        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = ops.mean(keras.losses.sparse_categorical_crossentropy(y, predicted))
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        return self._logs(loss, predicted)

    def test_step(self, data):
        x, y = data
        predicted = self(x, training=False)
        return self._logs(ops.mean(keras.losses.sparse_categorical_crossentropy(y, predicted)), predicted)

    def _logs(self, loss, predicted):
        self.loss_tracker.update_state(loss)
        self.confidence.update_state(ops.max(predicted, axis=-1))
        return {metric.name: metric.result() for metric in self.metrics}


class Encoding(keras.Model):
    """`compute_loss` wires some of the layers itself, through `encode`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first = layers.Dense(8, activation="relu", name="hidden")
        self.second = layers.Dense(4, name="code")
        self.head = layers.Dense(3, activation="softmax", name="out")

    def encode(self, x):
        return self.second(self.first(x))

    def call(self, x):
        return self.head(self.encode(x))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight, training) + ops.mean(ops.square(self.encode(x)))


# Models whose `call` cannot be followed


class Branching(keras.Model):
    """Control flow on values. It has `get_config` and `**kwargs`."""

    def __init__(self, width=8, **kwargs):
        super().__init__(**kwargs)
        self.width = width
        self.hidden = layers.Dense(width, activation="relu", name="hidden")
        self.head = layers.Dense(3, activation="softmax", name="out")

    def call(self, x):
        x = self.hidden(x)
        if ops.max(x) > 1.0:
            x = x / ops.max(x)
        return self.head(x)

    def compute_output_shape(self, input_shape):
        return (input_shape[0], 3)

    def get_config(self):
        return {**super().get_config(), "width": self.width}


class RawTensorFlow(keras.Model):
    """No `get_config` and no `**kwargs`. It needs TensorFlow."""

    def __init__(self, width=8):
        super().__init__()
        self.hidden = layers.Dense(width, name="hidden")
        self.head = layers.Dense(3, name="out")

    def call(self, x):
        import tensorflow as tf

        x = tf.nn.relu(self.hidden(x))
        return tf.nn.softmax(self.head(x))


class NoisyInTraining(keras.Model):
    """It computes one thing in training and another otherwise."""

    def __init__(self, width=8, **kwargs):
        super().__init__(**kwargs)
        self.hidden = layers.Dense(width, activation="relu", name="hidden")
        self.head = layers.Dense(3, activation="softmax", name="out")

    def call(self, x, training=False):
        x = self.hidden(x)
        if training:
            x = x * 2.0
        return self.head(x)


class Penalized(keras.Model):
    """It adds a loss in `call`, and uses a weight of its own there."""

    def __init__(self, width=8, **kwargs):
        super().__init__(**kwargs)
        self.hidden = layers.Dense(width, activation="relu", name="hidden")
        self.head = layers.Dense(3, name="out")
        self.temperature = self.add_weight(shape=(), initializer="ones", name="temperature")

    def call(self, x):
        x = self.hidden(x)
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return ops.softmax(self.head(x) / self.temperature)


WIRED = {cls.__name__: cls for cls in (Classifier, Stack, SmallResNet, Tickets, OwnLoss, OwnSteps, Encoding)}
UNWIRED = {cls.__name__: cls for cls in (Branching, RawTensorFlow, NoisyInTraining, Penalized)}
CUSTOM_OBJECTS = {**WIRED, **UNWIRED, "ResidualBlock": ResidualBlock}
NEED_TENSORFLOW = {"OwnSteps", "RawTensorFlow", "Branching"}


def data_for(name):
    if name == "Tickets":
        return {"words": TOKENS, "tags": ROWS}, {"department": LABELS, "priority": ROWS[:, :1]}
    return (IMAGES if name == "SmallResNet" else ROWS), LABELS


def subclassed(name, built=True):
    """A compiled model of the class with that name, and its `(x, y)`."""
    keras.utils.set_random_seed(0)
    model, (x, y) = CUSTOM_OBJECTS[name](), data_for(name)
    if built:
        model(x)
    loss = {"Tickets": {"department": LOSS, "priority": "mse"}, "OwnLoss": None, "OwnSteps": None}.get(name, LOSS)
    model.compile("adam", loss)
    return model, (x, y)
