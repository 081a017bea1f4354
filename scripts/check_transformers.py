"""Compare our outputs with the `transformers` library's: `python -m scripts.check_transformers`.

It takes models as `--model` does, and by default one of each family. A folder that `fedfusion
export` wrote is compared with PEFT. It needs the `peft` extra.
"""

import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np
import peft
import torch
import transformers
from flax import traverse_util
from sklearn.datasets import load_sample_images

import fedfusion_jax as ff
from fedfusion_jax.core.federation import as_inputs
from fedfusion_jax.engine.trained import SavedModels
from fedfusion_jax.integrations.huggingface.peft import CONFIG
from fedfusion_jax.integrations.huggingface.transformers import Pretrained

TOLERANCE = 1e-4
MODELS = (
    "hf://sentence-transformers/all-MiniLM-L6-v2",
    "hf://distilbert/distilbert-base-uncased",
    "hf://FacebookAI/roberta-base",
    "hf://distilbert/distilgpt2",
    "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
    "hf://google/vit-base-patch16-224",
)
TEXTS = ["Ten hospitals train one model, and no record leaves its site!", "Naïve café.", "Why?"]
TOKENS = 24  # which hold each of them whole


def their_model(folder: Path, task: str, outputs: int) -> torch.nn.Module:
    """The library's model for the task, in testing mode."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = getattr(config, "eos_token_id", 0)
    kind = transformers.AutoModelForCausalLM
    if task != "next-token":
        config.num_labels = outputs
        images = config.model_type == "vit"
        kind = getattr(
            transformers, f"AutoModelFor{'Image' if images else 'Sequence'}Classification"
        )
    options = {"config": config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
    torch.manual_seed(0)  # for layers that the checkpoint lacks
    return kind.from_pretrained(folder, **options).eval()


def their_inputs(folder: Path, examples: list, padding: int) -> dict[str, torch.Tensor]:
    """Texts or image files, as the library's own preprocessing gives them."""
    if isinstance(examples[0], Path):
        processor = transformers.ViTImageProcessorPil.from_pretrained(folder)
        return processor(list(map(str, examples)), return_tensors="pt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
    return tokenizer(examples, padding=True, return_tensors="pt", return_token_type_ids=False)


def their_logits(model: torch.nn.Module, folder: Path, examples: list) -> np.ndarray:
    """For each example, or for each token that is not padding."""
    inputs = their_inputs(folder, examples, model.config.pad_token_id)
    with torch.no_grad():
        logits = model(**inputs).logits
    return (logits[inputs["attention_mask"] > 0] if logits.ndim == 3 else logits).numpy()


def gap(model: torch.nn.Module, folder: Path, examples: list, ours: np.ndarray) -> float:
    """The largest difference between `ours` and the logits of `model`."""
    if ours.ndim == 3:  # our column for the token 0 is the last
        real = their_inputs(folder, examples, model.config.pad_token_id)["attention_mask"].numpy()
        ours = np.concatenate([ours[..., -1:], ours[..., 1:-1]], -1)[:, : real.shape[1]][real > 0]
    return float(np.abs(ours - their_logits(model, folder, examples)).max())


def our_model(base: Pretrained, task: str, examples: list, outputs: int) -> tuple:
    """The examples as inputs, the module and its variables."""
    encoder = base.preprocessor
    encoder = encoder if base.architecture.patches else dataclasses.replace(encoder, length=TOKENS)
    x, y, names = encoder(examples), np.zeros(len(examples), np.int32), map(str, range(outputs))
    dataset = ff.Dataset(x, y, x, y, tuple(names), encoder=encoder, task=task)
    return as_inputs(x), *base.network(dataset)


def compare(source: str | Path, task: str, examples: list, outputs: int = 3) -> list[float]:
    """`gap` for a checkpoint, and if that is over the tolerance, `gap` in float64 too.

    Both sides get the same values for the layers that the checkpoint lacks.
    """
    base = ff.load_pretrained(source)
    x, module, variables = our_model(base, task, examples, outputs)
    model = their_model(base.folder, task, outputs)
    params = traverse_util.flatten_dict(variables["params"])
    stock = dict(base.read(params))
    for path in (p for p in params if np.shape(stock.get(p)) != params[p].shape):
        weights = torch.from_numpy(base.names.theirs(path, params[path]))
        model.get_parameter(base.names.array(path)).data = weights
    found = gap(model, base.folder, examples, np.asarray(jax.jit(module.apply)(variables, x)))
    if found <= TOLERANCE:
        return [found]
    with jax.enable_x64(True):
        ours = jax.jit(module.apply)(jax.tree.map(lambda a: a.astype(float), variables), x)
    return [found, gap(model.double(), base.folder, examples, np.asarray(ours))]


def compare_adapter(folder: Path, photos: list[Path]) -> float:
    """`gap` between what `fedfusion predict` and PEFT make of an exported adapter."""
    saved = SavedModels.of(folder, None, None)
    base, ours = saved.base, saved.shared
    examples = photos if base.architecture.patches else TEXTS
    model = their_model(base.folder, ours.task, len(ours.class_names))
    adapted = peft.PeftModel.from_pretrained(model, folder)
    if base.architecture.patches:
        x = ours.read(examples).x
    else:  # the run may cut texts, and the library does not
        x = dataclasses.replace(base.preprocessor, length=TOKENS)(examples)
    logits = jax.jit(ours.model.predict)(ours.variables, as_inputs(x))
    if order := ours.header.get("output_order"):
        logits = logits[:, np.array(order)]
    return gap(adapted, base.folder, examples, np.asarray(logits))


def main(sources: list[str]) -> int:
    """Fail if a gap is over the tolerance, unless float64 shows it to be rounding."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    photos, failed = list(map(Path, load_sample_images().filenames)), False
    for source in sources:
        if Path(source, CONFIG).is_file():
            failed |= not (found := compare_adapter(Path(source), photos)) <= TOLERANCE
            print(f"{found:.1e}  {source}, against PEFT", flush=True)
            continue
        base = ff.load_pretrained(source)
        given = (photos, len(base.config.get("id2label", "")) or 3)
        for task in ["classification", *["next-token"] * base.architecture.causal]:
            gaps = compare(source, task, *given if base.architecture.patches else [TEXTS])
            failed |= not (np.isfinite(gaps[0]) and gaps[-1] <= TOLERANCE)
            mark = f": over {TOLERANCE:g}, and {gaps[1]:.1e} in float64" if gaps[1:] else ""
            print(f"{gaps[0]:.1e}  {base.source}, {task}{mark}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODELS)))
