"""Models as ONNX files: writing them, checking them, and running them as networks."""

from importlib.util import find_spec

from anysize.errors import InputError


def require(*packages: str) -> None:
    """Raise InputError if a package of the ONNX extra is missing. Call it before importing a module of this package."""
    if missing := [name for name in packages if find_spec(name) is None]:
        cause = f"ONNX files need packages that are not installed ({', '.join(missing)})"
        raise InputError(cause, "Install the extra anysize[onnx], or: pip install onnx onnxruntime onnxscript")
