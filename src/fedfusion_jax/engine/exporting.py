"""Writing a run's model as a PEFT adapter."""

import dataclasses
import json
from pathlib import Path

from flax import traverse_util

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.data.study import NEXT_TOKEN, REGRESSION
from fedfusion_jax.engine import dependencies, tensors
from fedfusion_jax.engine.trained import SavedModels
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.files import write_text
from fedfusion_jax.integrations.huggingface import companions, head, peft
from fedfusion_jax.integrations.huggingface.base import describe_base
from fedfusion_jax.integrations.huggingface.transformers import Pretrained, load_pretrained
from fedfusion_jax.migrations import pretrained_3
from fedfusion_jax.models import projection


def _check_legacy_base(base: Pretrained) -> None:
    """Reject a model of format 3 whose forward pass `transformers` would compute differently."""
    trained, current = base.architecture, load_pretrained(base.source).architecture
    for field, name in {"frequencies": "rope_scaling", "tied": "tie_word_embeddings"}.items():
        if getattr(trained, field) != getattr(current, field):
            raise InputError(
                f"An earlier release trained this model, and read the {name} of {base.source} "
                f"differently from transformers. Use `fedfusion predict`, or train it again."
            )


def _warn_about_labels(base: Pretrained, labels: tuple[str, ...], config_path: Path) -> None:
    """Warn if the checkpoint's `id2label` would give the exported outputs other names."""
    is_named = any(name != f"LABEL_{index}" for index, name in base.label_names.items())
    if is_named and base.match_labels(labels) != [*range(len(base.label_names))]:
        warn(
            f"The adapter's outputs are {listed(labels)}, but the id2label of {base.source} has "
            f"{listed(list(base.label_names.values()))}. Load the base model with {config_path}."
        )


def _describe_usage(encoding: Encoding) -> list[str]:
    """Return what a caller of the adapter must do that its files cannot express."""
    notes = []
    if len(columns := getattr(encoding.inputs, "text_columns", ())) > 1:
        form = "as a pair" if encoding.inputs.text.segments == "pair" else "joined by a space"
        notes.append(f"Give the tokeniser {listed(columns)} in that order, {form}.")
    if encoding.task == NEXT_TOKEN and encoding.layout and encoding.layout.labels:
        notes.append("End each prompt with a line break, and apply no chat template.")
    if target := encoding.target:
        formula = f"output * {list(target.scale)} + {list(target.mean)}"
        formula = f"sinh({formula})" if target.squashed else formula
        notes.append(f"The outputs are standardised: the prediction is {formula}.")
    return notes


def export(
    folder: Path,
    out: Path,
    algorithm: str | None,
    seed: int | None,
    client: str | None,
    standardised: bool = False,
) -> list[str]:
    """Write the adapter, with the config and the preprocessor under which it equals `predict`.

    Args:
      folder: the run directory.
      out: the output directory.
      algorithm: as in `load_model`.
      seed: as in `load_model`.
      client: as in `load_model`.
      standardised: keep a regression's outputs on the scale on which it was trained.

    Returns:
      Instructions for the adapter's user.

    Raises:
      InputError: if PEFT cannot represent the model.
    """
    saved = SavedModels.of(folder, algorithm, seed)
    if (base := saved.base) is None:
        raise InputError(
            f"The model of {folder} is no pretrained transformer, so PEFT could not load it. Its "
            f"arrays are in {folder / 'models'}."
        )
    if client is None and not saved.scored:
        raise InputError(f"{saved.algorithm} gives each client a model. Choose one with --client.")
    model = saved.model(client)
    if projection.NAME in model.variables["params"]:
        raise InputError("An adapter cannot hold MOON's projection head. Choose another client.")
    if standardised and model.task != REGRESSION:
        raise InputError(f"--standardised is for a regression, not {model.task}. Leave it out.")
    if base.is_legacy:
        _check_legacy_base(base)
    encoding, params = model.encoding, traverse_util.flatten_dict(model.variables["params"])
    assert encoding is not None
    if encoding.target and not standardised:
        params = head.fold_target_scale(params, encoding.target)
        encoding = dataclasses.replace(encoding, target=None)
    # Standardised outputs keep the order of their means and scales.
    keeps_order = model.task == NEXT_TOKEN or encoding.target
    order = [] if keeps_order else head.choose_output_order(base, model.class_names)
    labels = tuple(model.class_names[index] for index in order) or model.class_names
    config, arrays = peft.to_peft(base, head.permute_outputs(params, order) if order else params)
    files = companions.build_companion_files(base, encoding, labels) | {peft.CONFIG: config}
    if order and len(labels) > 1:
        _warn_about_labels(base, labels, out / companions.MODEL_CONFIG)

    with pretrained_3.set_active(base.is_legacy):
        digests = dependencies.get_digests(dependencies.list_model_files(base.source))
    header = model.header | {"algorithm": saved.algorithm, "seed": saved.seed, "scored": True}
    header |= {"personal": False, "encoding": encoding.to_json(), "output_order": order}
    header |= {"files": digests, "base": describe_base(base, params)}
    if model is not saved.shared:
        header.pop("privacy", None)  # ε does not cover a client's own model
    tensors.write(out / peft.WEIGHTS, arrays, header)
    for name, content in files.items():
        (out / name).parent.mkdir(exist_ok=True)
        write_text(out / name, json.dumps(content, indent=2) + "\n")
    return _describe_usage(encoding)
