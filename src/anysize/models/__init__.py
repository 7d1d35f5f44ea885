"""Networks: a backbone, an optional neck and heads.

`anysize.models` is both this package and the public function `anysize.models()`, so the package is callable. Setting a
module's `__class__` is Python's documented way to do that.
"""

import sys
from types import ModuleType


class _CallablePackage(ModuleType):
    def __call__(self) -> dict[str, dict[str, str]]:
        """Describe the `heads` and `backbones` that can form a model name, `HEAD` or `HEAD-BACKBONE`."""
        from anysize.models.registry import describe_models

        return describe_models()


sys.modules[__name__].__class__ = _CallablePackage
