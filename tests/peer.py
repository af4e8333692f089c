"""pytorch-ood's detectors, without the package's own __init__, which needs torchvision."""

import importlib
import importlib.util
import sys


def pytorch_ood(module="detector"):
    """A module of pytorch-ood, or None if that is not installed."""
    if "pytorch_ood" not in sys.modules:
        spec = importlib.util.find_spec("pytorch_ood")
        if spec is None:
            return None
        sys.modules["pytorch_ood"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"pytorch_ood.{module}")
