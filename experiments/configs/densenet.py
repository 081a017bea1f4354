"""DenseNet-121 with growth 12, as in the FedFusion authors' repository."""

import fedfusion_jax as ff


def narrow(classes: int) -> ff.models.DenseNet121:
    return ff.models.DenseNet121(classes, growth=12)
