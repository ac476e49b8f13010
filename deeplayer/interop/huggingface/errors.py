"""What goes wrong while loading a pretrained model."""


class PretrainedModelError(ValueError):
    """A model's files are damaged, or describe something that cannot be reproduced exactly."""
