"""The error of an export."""


class ExportError(ValueError):
    """A layer, or an input, cannot be expressed in ONNX."""
