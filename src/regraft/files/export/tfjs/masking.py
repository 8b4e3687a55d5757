"""Making masks do what they do in Keras.

TensorFlow.js passes a mask through other layers than Keras does, and uses one only in recurrent layers. Once it has
met a mask, it hands it to each later layer that has none.
"""

from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from regraft.files.export.tfjs.site import Rule, Site, settings_of
from regraft.files.export.tfjs.topology import Port

_NEVER = 3e38
WITHOUT = "Do without the mask (mask_zero=False), and train again."


def for_recurrence(site: Site, x: Port) -> Port:
    """`x` with the mask that Keras gives the layer, or with one that hides nothing."""
    if not site.masked:
        return replace(site.aid("Masking", x, mask_value=_NEVER), masked=True) if site.amid_masks else x
    return x if x.masked else _remasked(site, x, site.shape[-1], as_numbers(site))


def as_numbers(site: Site) -> Port:
    """The mask as one channel of 1 and 0: how much a count has gone up that stands still at masked steps."""
    if site.mask is None:
        refuse_mask(site)
    source, width = site.mask
    counting = {"kernel": np.zeros((width, 1)), "recurrent_kernel": np.ones((1, 1)), "bias": np.ones(1)}
    count = site.aid("SimpleRNN", source, counting, units=1, activation="linear", return_sequences=True)
    rise = {"kernel": np.reshape([-1, 1], (2, 1, 1))}
    return site.aid("Conv1D", site.padded_in_front(count, 1, 1), rise, filters=1, kernel_size=[2], use_bias=False)


def _remasked(site: Site, x: Port, width: Any, numbers: Port) -> Port:
    """`x` with zeros at masked steps, and the mask. An extra channel keeps a true step of zeros from being masked."""
    marked = site.aid("Concatenate", [site.aid("Multiply", [x, numbers]), numbers], axis=-1)
    masked = replace(site.aid("Masking", marked, mask_value=0), masked=True)
    return site.aid("Dense", masked, {"kernel": np.eye(width + 1, width)}, units=width, use_bias=False)


def mean_of_unmasked(site: Site, x: Port) -> Port:
    """A softmax gives each true step an equal share, and the others none."""
    scores = site.aid("Rescaling", site.reshaped(as_numbers(site), [1, site.shape[1]]), scale=1e4, offset=-1e4)
    shares = site.aid("Activation", scores, activation="softmax")
    return site.reshaped(site.add("Dot", [shares, x], axes=[2, 1]), site.result[1:])


def refuse_mask(site: Site) -> NoReturn:
    site.refuse("it would treat the mask otherwise than Keras does.", WITHOUT)


def _embedding(site: Site, layer: Any, x: Port) -> Port:
    masks, weights = layer.mask_zero and site.amid_masks, {"embeddings": layer.embeddings}
    y = site.add("Embedding", x, weights, mask_zero=masks, **settings_of(layer, "input_dim", "output_dim"))
    return replace(y, masked=masks)


def _masking(site: Site, layer: Any, x: Port) -> Port:
    return replace(site.add("Masking", x, mask_value=layer.mask_value), masked=True)


RULES: dict[str, Rule] = {"Embedding": _embedding, "Masking": _masking}
