"""The buffer pool from which our custom operators take their outputs."""

from fast_trainer import _native

WORKSPACE = _native.Workspace()
