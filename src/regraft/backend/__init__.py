"""All that differs between TensorFlow, JAX and PyTorch. `backend` is the one that Keras runs on."""

import keras

from regraft.backend.interface import Backend

backend: Backend
match keras.backend.backend():
    case "tensorflow":
        from regraft.backend.tensorflow import TensorFlowBackend

        backend = TensorFlowBackend()
    case "jax":
        from regraft.backend.jax import JaxBackend

        backend = JaxBackend()
    case "torch":
        from regraft.backend.torch import TorchBackend

        backend = TorchBackend()
    case other:
        raise ImportError(f'regraft needs the Keras backend "tensorflow", "jax" or "torch", but it is "{other}".')
