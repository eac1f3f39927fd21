"""Any text model that transformers has a class for, whole and in fp32. It needs no architecture of ours."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import transformers

from sparkport.models.architectures.inert_keys import INERT_KEYS, STORAGE_KEYS
from sparkport.models.formats.names import outside_the_text_model
from sparkport.runtime.errors import SparkportError


class WholeModel:
    def __init__(self, config: dict[str, Any], tensors: Mapping[str, np.ndarray], what: str) -> None:
        """Load the model from `tensors`, which have the names under which transformers saves them."""
        parsed = _parsed(config, what)
        model_class = _class_for(parsed, what)
        if model_class.config_class is not type(parsed):
            parsed = parsed.get_text_config()
        state = {name: torch.from_numpy(values) for name, values in tensors.items()}
        options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
        self._model, report = model_class.from_pretrained(None, config=parsed, state_dict=state, **options)
        self._model.generation_config = transformers.GenerationConfig()
        unloaded = (*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"]))
        self.missing = sorted(name for name in unloaded if not outside_the_text_model(name))

    @torch.no_grad()
    def logits(self, ids: Sequence[int]) -> np.ndarray:
        return self._model(input_ids=self._batch(ids)).logits[0].numpy()

    def generate(self, ids: Sequence[int], max_tokens: int, stop: Collection[int]) -> list[int]:
        """Return the greedy continuation, with the token that stopped it."""
        batch = self._batch(ids)
        options = {"max_new_tokens": max_tokens, "eos_token_id": list(stop) or None, "pad_token_id": 0}
        output = self._model.generate(batch, attention_mask=torch.ones_like(batch), do_sample=False, **options)
        return output[0, len(ids) :].tolist()

    def _batch(self, ids: Sequence[int]) -> torch.Tensor:
        if max(ids) >= (vocab := self._model.get_input_embeddings().num_embeddings):
            raise SparkportError(
                f"Token {max(ids)} is outside the vocabulary of {vocab}. Use the model's own tokenizer."
            )
        return torch.tensor([ids])


def text_settings(config: dict[str, Any], what: str) -> dict[str, Any]:
    """Return what transformers makes of a config's text model, so that two spellings of one model are equal."""
    parsed = _parsed(config, what)
    _class_for(parsed, what)
    keys = {key: value for key, value in parsed.get_text_config().to_dict().items() if key not in INERT_KEYS}
    if isinstance(keys.get("rope_parameters"), dict):
        keys["rope_parameters"].pop("type", None)  # the older name of rope_type
    return keys | {"model_type": parsed.get_text_config().model_type}


def _parsed(config: dict[str, Any], what: str) -> Any:
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise SparkportError(
            f"{what}: neither sparkport nor transformers {transformers.__version__} can run this "
            f"{config['model_type']} model. Upgrade transformers, or check the config."
        )
    try:
        keys = {key: deepcopy(value) for key, value in config.items() if key not in STORAGE_KEYS}
        return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(keys)
    except Exception as error:  # its validators share no base class
        reason = " ".join(str(error).split()).rstrip(".")
        raise SparkportError(f"transformers rejects the config of {what}: {reason}. Correct it.") from None


def _class_for(parsed: Any, what: str) -> Any:
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(parsed) in classes and not parsed.is_encoder_decoder:
            return classes[type(parsed)]
    raise SparkportError(f"{what} is a {parsed.model_type} model, which does not continue text. Pass one that does.")
