"""TrOCR (Li et al., 2021: https://arxiv.org/abs/2109.10282), on the modules of `transformers`."""

import json
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.decoded import Decoded, Outputs, TextDecoder, generated
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.models.transformers.extra import require_trocr
from raytrain_ocr.models.transformers.family import TrocrConfig
from raytrain_ocr.networks.layers import freeze
from raytrain_ocr.networks.network import Loss
from raytrain_ocr.networks.recognizer import Features, Recognizer, over_token_limit
from raytrain_ocr.text.vocab import Vocabulary


class Trocr(Recognizer):
    """`model.definition` holds the config of the `network`, and the `start` and `end` tokens."""

    is_capturable = False  # While a graph is captured, `transformers` copies from the host.

    def __init__(self, config: TrocrConfig, vocab: Vocabulary) -> None:
        super().__init__(config, vocab)
        require_trocr()
        from transformers import VisionEncoderDecoderConfig, VisionEncoderDecoderModel
        from transformers.initialization import no_init_weights

        definition = json.loads(config.definition)
        self._start, self._end = definition["start"], definition["end"]
        self.cached_tokens = 4 * config.beam * config.max_tokens  # They are 4 times a ViT's size.
        network: Any = VisionEncoderDecoderConfig.from_dict(definition["network"])
        side, longest = network.encoder.image_size, network.decoder.max_position_embeddings - 2
        size = (side, side) if isinstance(side, int) else tuple(side)
        if config.image.sizes != [size] or config.max_tokens > longest:
            raise InputError(
                f"This TrOCR needs model.image.sizes=[{list(size)}], and a model.max_tokens of at "
                f"most {longest}."
            )
        with no_init_weights():  # They are always loaded, and drawing them would take seconds.
            self.network: Any = VisionEncoderDecoderModel(network)
        self.network.tie_weights()
        self.network.encoder.pooler = None  # It has no pretrained weights, and is never used.
        positions = self.network.decoder.model.decoder.embed_positions
        if "weights" in vars(positions):  # Sinusoids that are no buffer would stay on the CPU.
            positions.register_buffer("weights", vars(positions).pop("weights"), persistent=False)
        freeze(self.network.encoder, config.freeze_encoder)
        self._keep_published_names()

    def encode(self, images: Images) -> Features:
        """Returns the patches, (batch, patches, dim)."""
        pixels = self.normalize(images).permute(0, 3, 1, 2)
        return (self.network.encoder(pixels).last_hidden_state,)

    def loss(
        self, features: Features, labels: Labels, refine: bool = False, use_kernels: bool = False
    ) -> Loss:
        """Returns the cross-entropy, summed over tokens. TrOCR has no refining stage."""
        losses = self._token_losses(features[0], labels).sum(1)
        return Loss((losses * labels.weights).sum(), ((labels.lengths + 1) * labels.weights).sum())

    def outputs(self, features: Features) -> Outputs:
        """Returns the features unchanged, because `generate` runs the decoder itself."""
        return features

    @torch.no_grad()
    def generate(self, outputs: Outputs, with_tokens: bool = False) -> list[Decoded]:
        """The text decoder. It decodes patches of (batch, patches, dim)."""
        from transformers import GenerationConfig
        from transformers.modeling_outputs import BaseModelOutput

        (patches,) = outputs
        settings = GenerationConfig(
            num_beams=self.config.beam,
            max_new_tokens=self.config.max_tokens + 1,
            decoder_start_token_id=self._start,
            eos_token_id=self._end,
            pad_token_id=self._end,
            use_cache=True,
        )
        found = self.network.generate(
            encoder_outputs=BaseModelOutput(patches), generation_config=settings
        )
        rows = ([*row, self._end] for row in found[:, 1:].tolist())
        texts = [row[: row.index(self._end)] for row in rows]
        losses = self._token_losses(patches, Labels.of(texts, [True] * len(texts)).to(self.device))
        return [
            generated(self.vocab, ids, math.prod(each), each if with_tokens else ())
            for ids, each in zip(texts, losses.neg().exp().nan_to_num(0).tolist(), strict=True)
        ]

    def build_decoder(self, language: LanguageModel | None = None) -> TextDecoder:
        return self.generate

    def batch_limits(self, canvas: Size) -> tuple[int, int]:
        return 16, super().batch_limits(canvas)[1]  # Each image takes 60 MB of the decoder's cache.

    def too_long(self, ids: list[int], canvas: Size) -> str | None:
        return over_token_limit(ids, self.config.max_tokens)

    def uniform_loss(self, canvas: Size) -> float:
        return math.log(self.vocab.classes)

    def _token_losses(self, patches: Tensor, labels: Labels) -> Tensor:
        """Returns the loss of each token and of the end token, (batch, length + 1)."""
        inputs = F.pad(labels.ids, (1, 0), value=self._start)
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        targets = F.pad(labels.ids, (0, 1)).where(positions < labels.lengths[:, None], self._end)
        logits = self.network(
            encoder_outputs=(patches,), decoder_input_ids=inputs, use_cache=False
        ).logits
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
            f"network.{name}": f"network.{by_tensor[id(tensor)]}" for name, tensor in own.items()
        }
        self.register_state_dict_post_hook(_to_published_names)
        self.register_load_state_dict_pre_hook(_to_own_names)


def _to_published_names(model: Trocr, state: dict[str, Tensor], *_: Any) -> None:
    state.update({new: state.pop(old) for old, new in model._published.items()})


def _to_own_names(model: Trocr, state: dict[str, Tensor], *_: Any) -> None:
    state.update({old: state.pop(new) for old, new in model._published.items() if new in state})
