"""A checkpoint's own modelling code, written for transformers 4.57 and mended from outside for version 5."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn
from transformers import masking_utils
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from sparkport.models.architectures.inert_keys import STORAGE_KEYS
from sparkport.models.architectures.places import EMBEDDING, HEAD, parameter_name
from sparkport.models.checkpoint import Checkpoint
from sparkport.models.modeling.lazy_model import LazyModel
from sparkport.runtime.errors import SparkportError


class RemoteModel(LazyModel):
    def _call(self, module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        with _blamed_on(self.checkpoint):
            return super()._call(module, *arguments, **keywords)

    def _load_head(self) -> None:
        """Load the whole head, since the checkpoint's code may multiply by its weight itself, or by a tied
        embedding.
        """
        names = self.checkpoint.stored_names
        self._load({HEAD: self.checkpoint.places[HEAD].shape})
        if names(HEAD) == names(EMBEDDING):
            self.model.get_submodule(self.modules["embedding"]).weight = self.model.lm_head.weight
        elif self.checkpoint.spec.tied:
            self._load({EMBEDDING: self.checkpoint.places[EMBEDDING].shape})


def remote_model(checkpoint: Checkpoint) -> LazyModel:
    source, modules = checkpoint.source, checkpoint.architecture.modules
    location = source.model or source.weights or str(Path(source.config or "").parent)
    with _blamed_on(checkpoint):
        config_class, model_class = (
            get_class_from_dynamic_module(checkpoint.config["auto_map"][name], location, revision=source.revision)
            for name in ("AutoConfig", "AutoModelForCausalLM")
        )
        _mend(model_class, parameter_name(EMBEDDING, modules))
        config = config_class(**{key: deepcopy(v) for key, v in checkpoint.config.items() if key not in STORAGE_KEYS})
        config._attn_implementation = "eager"
        model = RemoteModel(checkpoint, lambda: model_class(config), modules)
    expected = {parameter_name(name, modules) for name in checkpoint.places}
    if extra := [name for name, _ in model.model.named_parameters() if name not in expected]:
        raise SparkportError(
            f"The modelling code of {location} has a parameter, {extra[0]}, that its architecture does not. "
            "sparkport cannot export such a model."
        )
    return model


@contextmanager
def _blamed_on(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except SparkportError:
        raise
    except Exception as error:  # the code is the checkpoint's, and can raise anything
        raise SparkportError(
            f"The modelling code of {checkpoint.name} cannot be used: {type(error).__name__}: {error}. "
            "Leave out --trust-remote-code to use the built-in model."
        ) from None


def _mend(model_class: Any, embedding: str) -> None:
    if isinstance(model_class._tied_weights_keys, list):
        model_class._tied_weights_keys = dict.fromkeys(model_class._tied_weights_keys, embedding)
    module = sys.modules[model_class.__module__]
    for name in ("create_causal_mask", "create_sliding_window_causal_mask"):
        if hasattr(module, name):
            setattr(module, name, _with_old_keywords(getattr(masking_utils, name)))


def _with_old_keywords(create_mask: Callable) -> Callable:
    has_new_name = "cache" in inspect.signature(create_mask).parameters
    renamed = {"input_embeds": "inputs_embeds", "past_key_values": "cache" if has_new_name else "past_key_values"}

    def call(*args: Any, cache_position: Any = None, **keywords: Any) -> Any:
        return create_mask(*args, **{renamed.get(key, key): value for key, value in keywords.items()})

    return call
