"""`anysize import`."""

from anysize.api.model import Model
from anysize.api.sources import PathLike, as_path
from anysize.errors import InputError
from anysize.interop.huggingface.conversion import convert_transformers
from anysize.interop.huggingface.files import is_transformers_source
from anysize.interop.mmseg.conversion import convert_mmseg
from anysize.plan.files import build_plan_network, load_weights, write_model
from anysize.progress import say
from anysize.training.run import require_free


def convert(source: PathLike, checkpoint: PathLike | None = None, *, out: PathLike, task: str | None = None) -> Model:
    """Write another project's model as the model folder `out`.

    `source` is an mmsegmentation config (with its `checkpoint`), an mmsegmentation checkpoint that holds its config,
    or a transformers Mask2Former: a folder or `hf:REPO`. Nothing in them is executed. `task` settles whether a
    Mask2Former of transformers is for semantic or instance masks, which its files do not record.
    """
    folder, path = as_path(out), as_path(source)
    require_free(folder)
    if checkpoint is None and is_transformers_source(str(source)):
        plan, weights = convert_transformers(str(source), task)
    elif task not in (None, "semantic"):
        raise InputError("mmsegmentation's models are semantic", "Leave out --task.", path)
    elif checkpoint is not None:
        plan, weights = convert_mmseg(path, as_path(checkpoint))
    elif path.suffix.lower() == ".py":
        raise InputError("is a config, which holds no weights", "Give its checkpoint too.", path)
    elif not path.is_file():
        remedy = "Give an mmsegmentation config and checkpoint, a transformers folder with config.json, or hf:REPO."
        raise InputError("is not a model that can be imported" if path.exists() else "does not exist", remedy, path)
    else:
        plan, weights = convert_mmseg(None, path)
    network = build_plan_network(plan)
    load_weights(network, weights, as_path(checkpoint or source))
    write_model(folder, plan, network.state_dict())
    for note in plan.notes:
        say(f"Note: {note}")
    return Model(plan, network, folder)
