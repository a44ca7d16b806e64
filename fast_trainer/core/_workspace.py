"""The pool that the outputs of our operators come from."""

from fast_trainer import _native

WORKSPACE = _native.Workspace()
