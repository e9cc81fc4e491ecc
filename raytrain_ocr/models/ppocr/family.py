"""The keys of PP-OCR, its published models, and how they are opened."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from raytrain_ocr.config.family import CtcConfig, PretrainedConfig
from raytrain_ocr.config.registry import register_family
from raytrain_ocr.files.hub import Repository
from raytrain_ocr.files.location import Location
from raytrain_ocr.interop.paddle_files import GRAPH, SETTINGS
from raytrain_ocr.interop.peer_file import PeerFile, Translation
from raytrain_ocr.text.vocab import Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.interop.configs import ImportedConfig
    from raytrain_ocr.networks.recognizer import Recognizer
    from raytrain_ocr.runs.checkpoint import Checkpoint

# PaddleOCR pads a line to 320 pixels, and a longer line not at all.
WIDTHS = (*range(320, 640, 16), *range(640, 1280, 32), *range(1280, 3201, 64))
# PP-OCRv6 is as accurate with less padding, which is faster. PP-OCRv5 is not.
V6_WIDTHS = (*range(160, 320, 8), *WIDTHS)
# Training needs few buckets, because each has batches and a CUDA graph of its own.
TRAINING_WIDTHS = (320, 384, 448, 544, 640, 768, 928, 1120, 1344, 1600, 1920, 2560, 3200)
V6_TRAINING_WIDTHS = (160, 240, *TRAINING_WIDTHS)

PUBLISHED = (
    Repository(
        "PaddlePaddle/PP-OCRv6_tiny_rec_onnx",
        "2612ab37152ae0a677521bae4e1e3d4fb4cf7c30",
        "9ef676d6ed3c88256a2d92c640c44f25b0c40947e111b14b8be8f594091563e6",
        "ppocrv6-tiny",
        (GRAPH, SETTINGS),
    ),
    Repository(
        "PaddlePaddle/PP-OCRv6_small_rec_onnx",
        "b8f84f0b80c529de40b4fbb3544b84fa7233a513",
        "5435fd747c9e0efe15a96d0b378d5bd157e9492ed8fd80edf08f30d02fa24634",
        "ppocrv6-small",
        (GRAPH, SETTINGS),
    ),
    Repository(
        "PaddlePaddle/PP-OCRv6_medium_rec_onnx",
        "50c7eacafc52fa7bcf4194e8cd08e46f8558504b",
        "9c09abf0957f7968c7586464b7397b84ad2387a0497a351af40e9acc71b673ba",
        "ppocrv6-medium",
        (GRAPH, SETTINGS),
    ),
)


@register_family({"ppocr": {}})
class PpocrConfig(PretrainedConfig, CtcConfig):
    """A text recogniser of PaddleOCR, from PP-OCRv3 (https://arxiv.org/abs/2206.03001) on."""

    # Weight decay pulls weights towards 0, which is away from what they have learned.
    OPTIM: ClassVar = {"name": "muon", "lr": 1.2e-3, "weight_decay": 0.0}
    PUBLISHED = PUBLISHED
    FILES = (
        f"a PP-OCR recogniser with {GRAPH} and {SETTINGS} (PaddlePaddle's repositories of those "
        "end in _onnx)"
    )

    tokenizer: Literal["characters"] = "characters"
    freeze_encoder: Annotated[float, Field(ge=0, le=1)] | bool = 0.44
    rehearsal: Annotated[float, Field(ge=0)] = 1.0

    def build(self, vocab: Vocabulary) -> "Recognizer":
        from raytrain_ocr.models.ppocr.model import Ppocr

        return Ppocr(self, vocab)

    @property
    def rehearses(self) -> bool:
        return self.rehearsal > 0

    def for_fine_tuning(self, keeps_dictionary: bool = True) -> dict[str, Any]:
        keys = super().for_fine_tuning(keeps_dictionary)
        # Without its dictionary, there are no other characters to remember.
        keys["rehearsal"] = type(self).model_fields["rehearsal"].default * keeps_dictionary
        heights, widths = zip(*self.image.sizes, strict=True)
        if fewer := {WIDTHS: TRAINING_WIDTHS, V6_WIDTHS: V6_TRAINING_WIDTHS}.get(widths):
            keys["image"]["sizes"] = [(heights[0], width) for width in fewer]
        return keys

    @classmethod
    def locate(cls, place: Location) -> Location | None:
        from raytrain_ocr.models.ppocr.loading import file_in

        if place.is_folder():
            return file_in(place)
        return place if place.name.lower().endswith(".onnx") else None

    @classmethod
    def load(cls, place: Location, shown_as: Location | None = None) -> "Checkpoint":
        from raytrain_ocr.models.ppocr.loading import load

        return load(place, shown_as)

    @classmethod
    def load_repository(
        cls, repository: Repository, get: Callable[[str], Location | None]
    ) -> "Checkpoint | None":
        if not ((file := get(GRAPH)) and repository.fetch(SETTINGS)):
            return None
        repository.verify(file)
        return cls.load(file, repository.location)

    @classmethod
    def from_peer(cls, peer: PeerFile, dictionary: str | None) -> Translation | None:
        from raytrain_ocr.models.ppocr.peer_config import find_ppocr, translate_ppocr

        section = find_ppocr(peer)
        return Translation(translate_ppocr(peer, section, dictionary)) if section else None

    @classmethod
    def import_weights(cls, imported: "ImportedConfig", weights: str, out: str) -> list[str]:
        from raytrain_ocr.models.ppocr.peer_config import HOW_TO_CONVERT

        raise imported.peer.error(
            f"PP-OCR's weights are loaded from ONNX, not imported. To use {weights}, "
            f"{HOW_TO_CONVERT}."
        )
