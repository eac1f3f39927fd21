"""The torch side of the reference. Nothing else in the package imports torch or transformers."""

import logging

# transformers advises installing GPU kernels for recurrent layers, which a reference on the CPU cannot use.
logging.getLogger("transformers.integrations.hub_kernels").addFilter(
    lambda record: "falling back to its reference PyTorch implementation" not in record.getMessage()
)
