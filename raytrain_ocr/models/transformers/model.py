"""An encoder of images and a decoder of subwords, on the modules of `transformers`."""

import math
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.decoded import Decoded, Outputs, TextDecoder, generated
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.models.transformers.definition import (
    Definition,
    input_size,
    most_tokens,
    require_transformers,
)
from raytrain_ocr.models.transformers.family import TransformersConfig
from raytrain_ocr.networks.layers import freeze
from raytrain_ocr.networks.network import Loss
from raytrain_ocr.networks.recognizer import Features, Recognizer, over_token_limit
from raytrain_ocr.text.vocab import Vocabulary

# An image of 384 by 384 takes 60 MB of the decoder's cache, and a page takes more.
_CPU_BATCH, _CPU_BATCH_PIXELS = 16, 2**22


class EncoderDecoder(Recognizer):
    is_proven = True
    is_capturable = False  # While a graph is captured, `transformers` copies from the host.
    mean: Tensor
    std: Tensor

    def __init__(self, config: TransformersConfig, vocab: Vocabulary) -> None:
        super().__init__(config, vocab)
        require_transformers()
        from transformers import VisionEncoderDecoderConfig

        self._definition = definition = Definition.parse(config.definition)
        self.cached_tokens = 4 * config.beam * config.max_tokens  # They are 4 times a ViT's size.
        network = VisionEncoderDecoderConfig.from_dict(definition.network)
        size = tuple(definition.size or input_size(network))
        longest = most_tokens(network, definition.prompt)
        if config.image.sizes != [size] or config.max_tokens > longest:
            raise InputError(
                f"This model needs model.image.sizes=[{list(size)}], and a model.max_tokens of at "
                f"most {longest}."
            )
        self.network = _build(network)
        for name, values in {"mean": definition.mean, "std": definition.std}.items():
            self.register_buffer(name, torch.tensor(values or [0.5] * 3), persistent=False)
        freeze(self.network.encoder, config.freeze_encoder)
        self._keep_published_names()

    def pixel_values(self, images: Images) -> Tensor:
        """Returns what the model's processor would, (batch, channels, height, width)."""
        symmetric = self.normalize(images)[..., : len(self.mean)]
        values = (symmetric * (0.5 / self.std) + (0.5 - self.mean) / self.std) * images.mask()
        processor = self.config.image.processor
        if processor and processor.kind in ("donut", "nougat"):
            values = _centred(values.where(images.mask(), -self.mean / self.std), images.extents)
        return values.permute(0, 3, 1, 2)

    def encode(self, images: Images) -> Features:
        """Returns the patches, (batch, patches, dim)."""
        return (self.network.encoder(self.pixel_values(images)).last_hidden_state,)

    def loss(self, features: Features, labels: Labels) -> Loss:
        """Returns the cross-entropy, summed over tokens."""
        losses = self._token_losses(features[0], labels).sum(1)
        return Loss((losses * labels.weights).sum(), ((labels.lengths + 1) * labels.weights).sum())

    @torch.no_grad()
    def generate(self, outputs: Outputs, with_tokens: bool = False) -> list[Decoded]:
        """The text decoder. It decodes patches of (batch, patches, dim)."""
        from transformers import GenerationConfig
        from transformers.modeling_outputs import BaseModelOutput

        (patches,), prompt, end = outputs, self._definition.prompt, self._definition.end
        own = {"eos_token_id": [end]} | self._definition.generation
        settings = GenerationConfig(
            num_beams=self.config.beam,
            max_new_tokens=self.config.max_tokens + len(prompt),
            decoder_start_token_id=prompt[0],
            pad_token_id=end,
            use_cache=True,
            **own,
        )
        found = self.network.generate(
            encoder_outputs=BaseModelOutput(patches), generation_config=settings
        )
        rows = found[:, len(prompt) :].tolist()
        texts = [list(takewhile(lambda n: n not in own["eos_token_id"], row)) for row in rows]
        losses = self._token_losses(patches, Labels.of(texts, [True] * len(texts)).to(self.device))
        return [
            generated(self.vocab, ids, math.prod(each), each if with_tokens else ())
            for ids, each in zip(texts, losses.neg().exp().nan_to_num(0).tolist(), strict=True)
        ]

    def build_decoder(self, language: LanguageModel | None = None) -> TextDecoder:
        return self.generate

    def batch_limits(self, canvas: Size) -> tuple[int, int]:
        fitting = max(_CPU_BATCH_PIXELS // math.prod(canvas), 1)
        return min(_CPU_BATCH, fitting), super().batch_limits(canvas)[1]

    def too_long(self, ids: list[int], canvas: Size) -> str | None:
        return over_token_limit(ids, self.config.max_tokens)

    def _token_losses(self, patches: Tensor, labels: Labels) -> Tensor:
        """Returns the loss of each token and of the end token, (batch, length + 1)."""
        inputs, prompt = labels.ids, self._definition.prompt
        for token in reversed(prompt):
            inputs = F.pad(inputs, (1, 0), value=token)
        positions = torch.arange(labels.ids.shape[1] + 1, device=inputs.device)
        in_text = positions < labels.lengths[:, None]
        targets = F.pad(labels.ids, (0, 1)).where(in_text, self._definition.end)
        logits = self.network(
            encoder_outputs=(patches,), decoder_input_ids=inputs, use_cache=False
        ).logits[:, len(prompt) - 1 :]
        losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view_as(targets) * (positions <= labels.lengths[:, None])

    def _keep_published_names(self) -> None:
        """Makes state dicts name the weights as the hub's files do.

        `transformers` renames its modules now and then, and a checkpoint must outlast that.
        """
        from transformers.core_model_loading import revert_weight_conversion

        own = self.network.state_dict()
        published = revert_weight_conversion(self.network, own)
        by_tensor = {id(tensor): name for name, tensor in published.items()}
        self._published = {
            f"network.{name}": f"network.{by_tensor.get(id(tensor), name)}"
            for name, tensor in own.items()
        }
        self.register_state_dict_post_hook(_to_published_names)
        self.register_load_state_dict_pre_hook(_to_own_names)


def _build(config: Any) -> Any:
    """Returns the network, whose weights are still to be loaded."""
    from transformers import GenerationConfig, VisionEncoderDecoderModel
    from transformers.initialization import no_init_weights

    with no_init_weights():  # Drawing them would take seconds.
        network: Any = VisionEncoderDecoderModel(config)
    network.tie_weights()
    network.generation_config = GenerationConfig()  # The definition has the model's own settings.
    # Training on several workers fails on a weight that is never used.
    network.encoder.pooler = None
    for name, weight in network.encoder.named_parameters():
        weight.requires_grad_(weight.requires_grad and not name.endswith("mask_token"))
    for module in network.decoder.modules():
        if "weights" in vars(module):  # TrOCR's sinusoids are no buffer, and would stay on the CPU.
            module.register_buffer("weights", vars(module).pop("weights"), persistent=False)
    return network


def _centred(values: Tensor, extents: Tensor) -> Tensor:
    """Rolls each image of (batch, height, width, channels) from its corner to the middle."""
    rows, columns = (
        (torch.arange(side, device=values.device) - (side - extent[:, None]) // 2) % side
        for side, extent in zip(values.shape[1:3], extents.T, strict=True)
    )
    batch = torch.arange(len(values), device=values.device)
    return values[batch[:, None, None], rows[:, :, None], columns[:, None, :]]


def _to_published_names(model: EncoderDecoder, state: dict[str, Tensor], *_: Any) -> None:
    state.update({new: state.pop(old) for old, new in model._published.items()})


def _to_own_names(model: EncoderDecoder, state: dict[str, Tensor], *_: Any) -> None:
    state.update({old: state.pop(new) for old, new in model._published.items() if new in state})
