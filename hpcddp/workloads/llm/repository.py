"""A model's files, in a folder or on the Hugging Face Hub. Its Python files and pickles are never loaded."""

import contextlib
import copy
import importlib.util
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hpcddp.errors import UsageError
from hpcddp.storage.safetensors_header import file_tensors, files_at
from hpcddp.storage.weights import LazyTensor, lazy_safetensors
from hpcddp.workloads.llm.heads import is_encoder
from hpcddp.workloads.llm.stock import auto_class

PACKAGES = ("transformers", "tokenizers", "safetensors", "datasets", "peft", "jinja2")
CONFIG_FILES = ["config.json", "generation_config.json"]
TOKENIZER_FILES = [
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


class Repository:
    """What `--base-model` names."""

    def __init__(self, name: str, revision: str | None) -> None:
        missing = [package for package in PACKAGES if importlib.util.find_spec(package) is None]
        if missing:
            raise UsageError(
                f"the llm workload needs {', '.join(missing)}; install the extra, with pip install '.[llm]' in "
                "hpcddp's folder."
            )
        self.name, self.revision = name, revision

    def fetch(self, patterns: list[str]) -> Path:
        """The folder with the files that match. The Hub's cache serves where there is no network."""
        if os.path.isdir(self.name):
            return Path(self.name)
        from huggingface_hub import errors

        no_folder = f"--base-model {self.name} is not a folder in {os.getcwd()}"
        try:
            return self._snapshot(patterns, offline=False)
        except errors.HFValidationError:
            message = f"{no_folder}, nor a name on the Hugging Face Hub; give the folder that holds config.json."
        except Exception as error:  # the Hub's client lets through the errors of whichever HTTP library it uses
            causes = (error, error.__cause__)
            if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
                message = (
                    f"{self.name} is a gated model; accept its licence on its Hugging Face page, then run "
                    "`hf auth login` or set HF_TOKEN."
                )
            elif isinstance(error, errors.RevisionNotFoundError):
                message = f"{self.name} has no revision {self.revision}; give --revision a branch, tag or commit."
            elif any(map(_is_refusal, causes)):
                message = (
                    f"{no_folder}, and the Hugging Face Hub offers no such model; check the name, which has the form "
                    "owner/model. For a private one, run `hf auth login` or set HF_TOKEN."
                )
            else:
                message = (
                    f"{no_folder}, and cannot be downloaded ({_first_line(error.__cause__ or error)}). On a machine "
                    f"with a network, run `hf download {self.name} --local-dir FOLDER`, and give --base-model FOLDER."
                )
        raise UsageError(message)

    def config(self, attention: str | None) -> Any:
        """The configuration of a decoder or an encoder that transformers itself implements."""
        import transformers

        folder = self._folder(CONFIG_FILES, lambda folder: (folder / "config.json").exists())
        if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
            raise UsageError(
                f"{self.name} is an adapter; give it as --init-from beside its own --base-model, or export its run "
                "with --merge."
            )
        if (folder / "history.jsonl").exists() and (folder / "ranks.json").exists():
            raise UsageError(f"{self.name} is a run; give it as --init-from, or give --base-model its export.")
        if not (folder / "config.json").exists():
            raise UsageError(f"{self.name} has no config.json; give --base-model what save_pretrained wrote.")
        try:
            settings = json.loads((folder / "config.json").read_bytes())
            kind = settings.get("model_type")
            if kind not in transformers.CONFIG_MAPPING:
                raise UsageError(
                    f"{self.name} is of type {kind}, which transformers {transformers.__version__} does not "
                    "implement, and hpcddp never runs a repository's own code; upgrade transformers, or write a "
                    "workload that builds the model."
                )
            # Any other name would be that of a kernel to download and run.
            named = settings.get("attn_implementation")
            attention = attention or (named if named in ("eager", "sdpa") else None)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config.update({"_attn_implementation": attention, "_experts_implementation": None})
        except UsageError:
            raise
        except Exception as error:  # each family validates its settings in its own way
            raise UsageError(f"cannot use {folder / 'config.json'}: {error}. Correct the file.") from None
        encoder = is_encoder(config)
        if config.is_encoder_decoder or not (encoder or auto_class(config)):
            raise UsageError(f"{self.name} is of type {kind}, not a causal language model; give --base-model one.")
        if attention is not None:
            try:
                with torch.device("meta"):
                    loader: Any = transformers.AutoModel if encoder else auto_class(config)
                    loader.from_config(copy.deepcopy(config), trust_remote_code=False)
            except ValueError as error:
                cause = str(error).partition(". ")[0]
                raise UsageError(f"{self.name} with {attention} attention: {cause}; use --attention eager.") from None
        for part in (config, config.get_text_config()):
            part.use_cache = False
            if getattr(part, "output_router_logits", False):  # which asks for one router loss over the whole batch
                part.output_router_logits = False
            vars(part).pop("quantization_config", None)  # the weights are widened as they are read
        return config

    def tokenizer_files(self) -> list[Path]:
        folder = self._folder(TOKENIZER_FILES, lambda folder: any(folder.glob("tokenizer*")))
        return sorted({path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()})

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        files = self.tokenizer_files()
        fix = "put a tokenizer.json beside config.json, as tokenizer.save_pretrained does"
        # Given no vocabulary, transformers makes an empty tokenizer of the model's family.
        if all(path.name.startswith(("tokenizer_config", "chat_", "special_", "added_")) for path in files):
            raise UsageError(f"{self.name} has no tokenizer; {fix}, or train on .npy or .bin files of tokens.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(files[0].parent, trust_remote_code=False)
        except Exception as error:  # the tokenizers package raises plain Exception
            raise UsageError(
                f"cannot load the tokenizer of {self.name} without running code from it ({_first_line(error)}); {fix}."
            ) from None
        if not tokenizer.is_fast:
            raise UsageError(f"the tokenizer of {self.name} cannot say where in the text a token lies; {fix}.")
        return tokenizer

    def weights_folder(self) -> Path:
        """The folder with the configuration and all the safetensors files."""
        folder = self._folder(CONFIG_FILES + WEIGHT_FILES, lambda folder: _weights_problem(folder) is None)
        problem = _weights_problem(folder)
        if problem:
            raise UsageError(f"{self.name} {problem}.")
        return folder

    def tensors(self) -> dict[str, LazyTensor]:
        """The weights under the names that the files give them."""
        return lazy_safetensors(files_at(self.weights_folder()))

    def _folder(self, patterns: list[str], complete: Callable[[Path], bool]) -> Path:
        """Asks the Hub only for what is not here, so that a job's ranks make no requests after `prepare()`."""
        if not os.path.isdir(self.name):
            with contextlib.suppress(OSError, ValueError):
                folder = self._snapshot(patterns, offline=True)
                if complete(folder):
                    return folder
        return self.fetch(patterns)

    def _snapshot(self, patterns: list[str], offline: bool) -> Path:
        from huggingface_hub import snapshot_download

        return Path(
            snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*", "*.py"],
                local_files_only=offline,
            )
        )


def _weights_problem(folder: Path) -> str | None:
    path = folder / "model.safetensors.index.json"
    if not (folder / "model.safetensors").exists() and not path.exists():
        return (
            "has no model.safetensors; add --from-scratch to train new weights, or convert pickled ones with "
            "AutoModelForCausalLM.from_pretrained(...).save_pretrained(FOLDER)"
        )
    try:
        for path in files_at(folder):
            file_tensors(path)
    except (OSError, ValueError, UsageError) as error:
        fix = "download it again, with `git lfs pull` if it is a clone"
        return f"has a missing or damaged {path.name} ({error}); {fix}"
    return None


def _is_refusal(error: BaseException | None) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
