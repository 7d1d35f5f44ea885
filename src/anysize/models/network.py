"""Building a network (a backbone, an optional neck and heads) from the model section of a plan."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, cast, get_type_hints

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anysize.errors import InputError, suggest
from anysize.geometry import Size, Window, round_up
from anysize.models.parts import Backbone, FeatureSpec, Head, Neck
from anysize.models.registry import BACKBONES, HEADS, NECKS, PartEntry
from anysize.models.settings import LossSettings, ModelSettings, PartSettings
from anysize.ops.devices import make_contiguous_on_mps
from anysize.ops.fields import Field

_TABLES: dict[str, Mapping[str, PartEntry]] = {"backbone": BACKBONES, "neck": NECKS}
_TABLES |= dict.fromkeys(("head", "head.base", "auxiliary"), HEADS)


class Network(nn.Module):
    """A complete model. Its input is normalised images (N, C, H, W) whose sides are at least `spec.minimum`."""

    is_exported = False
    """Whether it runs an ONNX graph."""

    def __init__(
        self, backbone: Backbone, neck: Neck | None, head: Head, auxiliary: Sequence[Head], loss: LossSettings
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.head = head
        self.auxiliary = nn.ModuleList(auxiliary)
        self.loss = loss
        self.spec: FeatureSpec = (neck or backbone).spec

    def features(self, images: Tensor, cached: list[Tensor] | None = None) -> list[Tensor]:
        """Return the head's input maps. If the backbone's output is given as `cached`, the backbone is not run."""
        features = list(map(make_contiguous_on_mps, self.backbone(images) if cached is None else cached))
        return features if self.neck is None else self.neck(features, images)

    def fields(self, images: Tensor) -> list[Field]:
        """Return each image's class scores as a `Field` of size (H, W), which computes only the windows read."""
        return self.head.fields(self.features(images), images)

    def forward(self, images: Tensor) -> Tensor:
        """Return all class scores as (N, K, H, W). The predictor uses `fields`, which needs far less memory."""
        return torch.stack([field.read(Window.of(field.size)) for field in self.fields(images)])

    def losses(self, images: Tensor, labels: Any, cached: list[Tensor] | None = None) -> dict[str, Tensor]:
        """Return the named losses of all heads. See `Head.losses` for `labels`."""
        features = self.features(images, cached)
        losses = self.head.losses(features, images, labels, self.loss)
        for index, head in enumerate(self.auxiliary):
            assert isinstance(head, Head)
            terms = head.losses(features, images, labels, self.loss)
            losses |= {f"auxiliary{index}.{name}": loss for name, loss in terms.items()}
        return losses

    def dry_run(self, images: Tensor) -> Tensor:
        """Return a scalar that depends on all that a training step computes. See `Head.dry_run`."""
        features = self.features(images)
        heads = cast(list[Head], [self.head, *self.auxiliary])
        outputs = [output for head in heads for output in head.dry_run(features, images, self.loss)]
        return torch.stack([output.sum() for output in outputs]).sum()

    def with_higher_limits(self, factor: int) -> "Network":
        """Return a network that shares these weights and finds up to `factor` times as many objects.

        It runs in PyTorch, since the limits of an exported graph are fixed.
        """
        return Network(self.backbone, self.neck, self.head.with_higher_limits(factor), [], self.loss).eval()

    def input_size(self, size: Size, *, aligned: bool = True) -> Size:
        """Return the size to pad an input to: at least the minimum and, if `aligned`, a multiple of every stride."""
        multiple = self.spec.multiple if aligned else 1
        height, width = (round_up(max(side, self.spec.minimum), multiple) for side in size)
        return height, width


def build_network(model: ModelSettings, bands: int, classes: int) -> Network:
    """Build a network with random weights. Incompatible options raise an InputError."""
    backbone = build_part(model.backbone, "backbone", bands)
    neck = build_part(model.neck, "neck", backbone.spec) if model.neck else None
    spec = (neck or backbone).spec
    head = build_part(model.head, "head", spec, classes)
    auxiliary = [build_part(part, "auxiliary", spec, classes) for part in model.auxiliary]
    return Network(backbone, neck, head, auxiliary, model.loss)


class _SkipInitialisation(TorchFunctionMode):
    """On the meta device, drawing weights does nothing but import PyTorch's compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_", "erfinv_", "trunc_normal_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def build_meta_network(model: ModelSettings, bands: int, classes: int) -> Network:
    """Build a network whose weights have shapes but no values. It raises if a part needs values to be built."""
    with torch.device("meta"), _SkipInitialisation():
        return build_network(model, bands, classes)


def fill_defaults(model: ModelSettings) -> ModelSettings:
    """Return `model` with every option of every part written out, so that a changed default cannot alter it later."""

    def fill(part: PartSettings, role: str) -> PartSettings:
        _, options = resolve_part(part, role)
        if "base" in options:
            options["base"] = fill(options["base"], "head.base")
        return {"kind": part["kind"], **options}

    parts = {
        "backbone": fill(model.backbone, "backbone"),
        "neck": fill(model.neck, "neck") if model.neck else model.neck,
        "head": fill(model.head, "head"),
        "auxiliary": tuple(fill(part, "auxiliary") for part in model.auxiliary),
    }
    return model.model_copy(update=parts)


def build_part(part: PartSettings, role: str, *arguments: Any) -> Any:
    """Build the part of the plan's key `model.ROLE`. `arguments` are the constructor's positional ones."""
    part_class, options = resolve_part(part, role)
    try:
        return part_class(*arguments, **options)
    except ValueError as error:
        remedy = f"Change it with --set model.{role}.OPTION=VALUE."
        raise InputError(f"model.{role} cannot be built: {error}", remedy) from error


@cache
def _list_options(part_class: Any) -> dict[str, tuple[inspect.Parameter, TypeAdapter]]:
    hints = get_type_hints(part_class.__init__, include_extras=True)
    return {
        name: (parameter, TypeAdapter(hints[name]))
        for name, parameter in inspect.signature(part_class).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def resolve_part(part: PartSettings, role: str) -> tuple[Any, dict[str, Any]]:
    """Import a part's class, and check its options against the constructor's keyword-only parameters."""
    table, key = _TABLES[role], f"model.{role}"
    given = dict(part)
    kind = str(given.pop("kind", ""))
    if kind not in table:
        raise InputError(f"{key}.kind: '{kind}' is not known", suggest(kind, table))
    part_class = pkgutil.resolve_name(f"anysize.models.{table[kind].class_path}")
    known = _list_options(part_class)
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"{key}.{unknown[0]} is not an option of '{kind}'", suggest(unknown[0], known))
    options = {}
    for name, (parameter, adapter) in known.items():
        if name not in given and parameter.default is parameter.empty:
            raise InputError(f"{key}.{name} is missing", f"Give it with --set {key}.{name}=VALUE.")
        try:
            options[name] = adapter.validate_python(given.get(name, parameter.default))
        except ValidationError as error:
            raise InputError(f"{key}.{name} cannot be {given[name]!r}", f"{error.errors()[0]['msg']}.") from None
    return part_class, options
