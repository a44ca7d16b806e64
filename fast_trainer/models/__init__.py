"""The built-in models and the model registry."""
