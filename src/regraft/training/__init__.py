"""The training loop, its thread and its callbacks, and evaluating and predicting beside it."""
