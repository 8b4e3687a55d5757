"""Subclassed models that hold other models and train them in a step of their own. All take the digits' 64 pixels.

| maker | `call` | `get_config` | `**kwargs` | labels | backends |
|---|---|---|---|---|---|
| `vae` | no | no | yes | none | TensorFlow |
| `portable_vae` | yes | yes | yes | none | all |
| `gan` | no | no | no | none | TensorFlow |
| `distiller` | yes | no | no | classes | all |
| `siamese` | yes | yes | yes | none | TensorFlow |
| `actor_critic` | no | no | no | rewards | TensorFlow |
"""

import keras
import numpy as np
import pytest
from keras import layers, ops

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="The step uses a GradientTape.")


def chain(name, width, *rest):
    return keras.Sequential([keras.Input((width,), name=f"{name}_input"), *rest], name=name)


class Sampling(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator(7)

    def call(self, inputs):
        mean, log_variance = inputs
        return mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seed_generator)


def divergence(mean, log_variance):
    return ops.mean(ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1, axis=1)) / 2


def _encoder(latents, sampled):
    pixels = keras.Input((64,), name="pixels")
    hidden = layers.Dense(16, "relu", name="hidden")(pixels)
    moments = [layers.Dense(latents, name=name)(hidden) for name in ("mean", "log_variance")]
    return keras.Model(pixels, [*moments, Sampling(name="sampling")(moments)] if sampled else moments, name="encoder")


def _decoder(latents):
    return chain("decoder", latents, layers.Dense(16, "relu", name="hidden"), layers.Dense(64, "sigmoid", name="out"))


class VAE(keras.Model):
    def __init__(self, encoder, decoder, **kwargs):
        super().__init__(**kwargs)
        self.encoder = encoder
        self.decoder = decoder
        self.trackers = {name: keras.metrics.Mean(name=name) for name in ("loss", "reconstruction_loss", "kl_loss")}

    @property
    def metrics(self):
        return list(self.trackers.values())

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, log_variance, z = self.encoder(data)
            restored = self.decoder(z)
            error = ops.mean(ops.sum(ops.square(data - restored), axis=1))
            kl = divergence(mean, log_variance)
            total = error + kl
        gradients = tape.gradient(total, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        for tracker, value in zip(self.metrics, (total, error, kl), strict=True):
            tracker.update_state(value)
        return {tracker.name: tracker.result() for tracker in self.metrics}

    def reconstruct(self, pixels):
        return self.decoder(self.encoder(pixels)[0])


def vae(latents=4):
    keras.utils.set_random_seed(0)
    model = VAE(_encoder(latents, sampled=True), _decoder(latents), name="vae")
    model.compile(optimizer=keras.optimizers.Adam(0.01))
    return model


class PortableVAE(keras.Model):
    """One of its parts is a plain layer."""

    def __init__(self, encoder, decoder, beta=1.0, **kwargs):
        super().__init__(**kwargs)
        self.encoder, self.sampling, self.decoder = encoder, Sampling(name="sampling"), decoder
        self.beta = beta
        self.kl_tracker = keras.metrics.Mean(name="kl_loss")

    def call(self, pixels):
        return self.decoder(self.encoder(pixels)[0])

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        mean, log_variance = self.encoder(x)
        restored = self.decoder(self.sampling([mean, log_variance]))
        kl = divergence(mean, log_variance)
        self.kl_tracker.update_state(kl)
        return ops.mean(ops.sum(ops.square(x - restored), axis=1)) + self.beta * kl

    def get_config(self):
        parts = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in ("encoder", "decoder")}
        return {"name": self.name, "beta": self.beta, **parts}

    @classmethod
    def from_config(cls, config):
        parts = {name: keras.saving.deserialize_keras_object(config[name]) for name in ("encoder", "decoder")}
        return cls(**{**config, **parts})


def portable_vae(latents=4):
    keras.utils.set_random_seed(0)
    model = PortableVAE(_encoder(latents, sampled=False), _decoder(latents), beta=0.5, name="vae")
    model.compile(optimizer=keras.optimizers.Adam(0.01))
    return model


class GAN(keras.Model):
    def __init__(self, discriminator, generator, latent_dim):
        super().__init__()
        self.discriminator = discriminator
        self.generator = generator
        self.latent_dim = latent_dim
        self.seed_generator = keras.random.SeedGenerator(11)

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer = d_optimizer
        self.g_optimizer = g_optimizer
        self.loss_fn = loss_fn
        self.d_loss_metric = keras.metrics.Mean(name="d_loss")
        self.g_loss_metric = keras.metrics.Mean(name="g_loss")

    @property
    def metrics(self):
        return [self.d_loss_metric, self.g_loss_metric]

    def noise(self, rows):
        return keras.random.normal((rows, self.latent_dim), seed=self.seed_generator)

    def train_step(self, real):
        rows = ops.shape(real)[0]
        fake = self.generator(self.noise(rows))
        both = ops.concatenate([fake, real], axis=0)
        is_fake = ops.concatenate([ops.ones((rows, 1)), ops.zeros((rows, 1))], axis=0)
        is_fake += 0.05 * tf.random.stateless_uniform(tf.shape(is_fake), self.seed_generator.next())
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(is_fake, self.discriminator(both))
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))

        with tf.GradientTape() as tape:
            g_loss = self.loss_fn(ops.zeros((rows, 1)), self.discriminator(self.generator(self.noise(rows))))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))

        self.d_loss_metric.update_state(d_loss)
        self.g_loss_metric.update_state(g_loss)
        return {"d_loss": self.d_loss_metric.result(), "g_loss": self.g_loss_metric.result()}


def gan(latents=4):
    keras.utils.set_random_seed(0)
    discriminator = chain("discriminator", 64, layers.Dense(16, "relu", name="hidden"), layers.Dense(1, name="out"))
    generator = chain(
        "generator", latents, layers.Dense(16, "relu", name="hidden"), layers.Dense(64, "sigmoid", name="out")
    )
    model = GAN(discriminator, generator, latent_dim=latents)
    model.compile(
        d_optimizer=keras.optimizers.Adam(0.003),
        g_optimizer=keras.optimizers.RMSprop(0.001),
        loss_fn=keras.losses.BinaryCrossentropy(from_logits=True),
    )
    return model


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.teacher = teacher
        self.student = student

    def compile(self, optimizer, metrics, student_loss_fn, distillation_loss_fn, alpha=0.1, temperature=3):
        super().compile(optimizer=optimizer, metrics=metrics)
        self.student_loss_fn = student_loss_fn
        self.distillation_loss_fn = distillation_loss_fn
        self.alpha = alpha
        self.temperature = temperature

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        taught = ops.softmax(self.teacher(x, training=False) / self.temperature)
        soft = self.distillation_loss_fn(taught, ops.softmax(y_pred / self.temperature)) * self.temperature**2
        return self.alpha * self.student_loss_fn(y, y_pred) + (1 - self.alpha) * soft


def distiller():
    """The teacher is frozen."""
    keras.utils.set_random_seed(0)
    teacher = chain("teacher", 64, layers.Dense(24, "relu", name="hidden"), layers.Dense(10, name="out"))
    teacher.trainable = False
    student = chain("student", 64, layers.Dense(8, "relu", name="hidden"), layers.Dense(10, name="out"))
    model = Distiller(student, teacher)
    model.compile(
        optimizer=keras.optimizers.Adam(0.01),
        metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
        student_loss_fn=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        distillation_loss_fn=keras.losses.KLDivergence(),
        alpha=0.3,
    )
    return model


class Distances(layers.Layer):
    def call(self, anchor, positive, negative):
        return tuple(ops.sum(ops.square(anchor - other), axis=-1) for other in (positive, negative))


class Siamese(keras.Model):
    def __init__(self, network, margin=0.5, **kwargs):
        super().__init__(**kwargs)
        self.network = network
        self.margin = margin
        self.loss_tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.loss_tracker]

    def call(self, inputs):
        return self.network(inputs)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self._triplet_loss(data)
        weights = self.network.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.loss_tracker.update_state(loss)
        return {"loss": self.loss_tracker.result()}

    def test_step(self, data):
        self.loss_tracker.update_state(self._triplet_loss(data))
        return {"loss": self.loss_tracker.result()}

    def _triplet_loss(self, data):
        near, far = self.network(keras.utils.unpack_x_y_sample_weight(data)[0])
        return tf.maximum(near - far + self.margin, 0.0)

    def get_config(self):
        return {"name": self.name, "margin": self.margin, "network": keras.saving.serialize_keras_object(self.network)}

    @classmethod
    def from_config(cls, config):
        return cls(**{**config, "network": keras.saving.deserialize_keras_object(config["network"])})


def siamese():
    """Its one part calls the model "embedding" three times."""
    keras.utils.set_random_seed(0)
    embedding = chain("embedding", 64, layers.Dense(16, "relu", name="hidden"), layers.Dense(4, name="out"))
    inputs = [keras.Input((64,), name=name) for name in ("anchor", "positive", "negative")]
    network = keras.Model(inputs, Distances(name="distances")(*map(embedding, inputs)), name="network")
    model = Siamese(network, name="siamese")
    model.compile(optimizer=keras.optimizers.Adam(0.01))
    return model


def triplets(x, y):
    """For each row, a list of itself, one of its class and one of another."""
    order = np.argsort(y, kind="stable")
    return [x[order], x[np.roll(order, 1)], x[np.roll(order, len(x) // 2)]]


class ActorCritic(keras.Model):
    """It makes its parts itself. They share a layer, and the critics are in a list and have no input layer."""

    def __init__(self, actions):
        super().__init__()
        self.actions = actions
        body = layers.Dense(16, "relu", name="body")
        state = keras.Input((64,), name="state")
        self.actor = keras.Model(state, layers.Dense(actions, name="policy")(body(state)), name="actor")
        self.critics = [keras.Sequential([body, layers.Dense(1, name="value")], name=f"critic_{n}") for n in (1, 2)]

    def compile(self, actor_optimizer, critic_optimizer):
        super().compile()
        self.optimizers = {"actor": actor_optimizer, "critic": critic_optimizer}

    def train_step(self, data):
        states, rewards = data
        with tf.GradientTape(persistent=True) as tape:
            policy = tf.nn.softmax(self.actor(states))
            expected = tf.reduce_sum(policy * rewards, axis=1, keepdims=True)
            values = [critic(states) for critic in self.critics]
            baseline = tf.stop_gradient(tf.minimum(*values))
            losses = {
                "actor": -tf.reduce_mean(policy * (rewards - baseline)),
                "critic": tf.reduce_mean(tf.square(tf.concat(values, axis=1) - tf.stop_gradient(expected))),
            }
        heads = [weight for critic in self.critics for weight in critic.layers[-1].trainable_weights]
        for role, weights in (("actor", self.actor.trainable_weights), ("critic", heads)):
            self.optimizers[role].apply_gradients(zip(tape.gradient(losses[role], weights), weights, strict=True))
        return {f"{role}_loss": loss for role, loss in losses.items()}

    def act(self, states):
        return ops.argmax(self.actor(states), axis=1)


def actor_critic():
    keras.utils.set_random_seed(0)
    model = ActorCritic(actions=10)
    model.compile(keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.05, momentum=0.9))
    return model


MAKERS = {each.__name__: each for each in (vae, portable_vae, gan, distiller, siamese, actor_critic)}
PORTABLE = ("portable_vae", "distiller")
CLASSES = {
    each.__name__: each for each in (Sampling, VAE, PortableVAE, GAN, Distiller, Distances, Siamese, ActorCritic)
}
"""For `custom_objects`."""


def arrays_for(name, x, y):
    """What that model's `fit` takes first, from digits and their classes: `(x,)` or `(x, y)`."""
    if name == "distiller":
        return x, y
    if name == "actor_critic":
        return x, np.eye(10, dtype="float32")[y]
    return (triplets(x, y) if name == "siamese" else x,)
