"""`Family`: what a kind of model supplies, as the class of its `model` section.

A family's module must import quickly, since every command reads a config and an export is used
without PyTorch. So its methods import their network when they are called.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_serializer, model_validator

from raytrain_ocr.config.sections import Beam, ImageConfig, Section
from raytrain_ocr.files.hub import Repository
from raytrain_ocr.files.location import Location
from raytrain_ocr.text.unicode import Direction
from raytrain_ocr.text.vocab import Tokenizer, Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.interop.configs import ImportedConfig
    from raytrain_ocr.interop.peer_file import PeerFile, Translation
    from raytrain_ocr.networks.recognizer import Recognizer
    from raytrain_ocr.runs.checkpoint import Checkpoint

_LINE_WIDTHS = (32, 48, 64, 96, 128, 192, 256, 352, 480, 672, 1024)
LINES = ImageConfig(sizes=[(32, w) for w in _LINE_WIDTHS], channels=1, normalize="standard")


class Family(Section):
    """What the loop, the search and the tracking need of any model, whatever it predicts.

    Attributes:
        OPTIM: What `auto` stands for in the `optim` section.
        LR_SCALE: Multiplies the range of learning rates that a search tries by default.
        REQUIRES: The optional packages that the network needs.
        TASK_KEYS: Its own keys that describe the task or the training, and not the size of the
            network. They are kept when an override names another model.
    """

    OPTIM: ClassVar[dict[str, Any]] = {"name": "muon", "lr": 1e-3}
    LR_SCALE: ClassVar[float] = 1.0
    REQUIRES: ClassVar[tuple[str, ...]] = ()
    TASK_KEYS: ClassVar[tuple[str, ...]] = ()

    name: str
    plugin: str | None = None  # The registry sets it to the module that has added the family.
    image: ImageConfig = LINES

    @property
    def augmentation(self) -> str:
        """What `auto` stands for in `data.augment`."""
        return "light"

    @classmethod
    def from_peer(cls, peer: "PeerFile", dictionary: str | None) -> "Translation | None":
        """Translates another trainer's config. Returns None if it is not of this family."""
        return None

    @classmethod
    def import_weights(cls, imported: "ImportedConfig", weights: str, out: str) -> list[str]:
        """Writes a peer's weights as a checkpoint, and returns the names of the unused ones."""
        raise imported.peer.error("only the weights of OpenOCR and PaddleOCR can be imported.")

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: Any) -> dict[str, Any]:
        """Only the section of a plugin has the key `plugin`."""
        return {key: v for key, v in serialize(self).items() if key != "plugin" or self.plugin}


class RecognizerConfig(Family):
    """The `model` section of a family that turns an image into text. See `register_family`.

    Attributes:
        OWN_VOCABULARY: Whether its classes are fixed, and do not come from the labels.
    """

    OWN_VOCABULARY: ClassVar[bool] = False

    tokenizer: Tokenizer = "characters"
    direction: Direction | Literal["auto"] = "auto"
    bidi: bool | Literal["by_line"] = True
    normalize_labels: bool = True

    @abstractmethod
    def build(self, vocab: Vocabulary) -> "Recognizer":
        """Returns the network, with random weights."""

    @property
    def ngram_order(self) -> int:
        """The length of the n-grams that guide its decoding, or 0 if none do."""
        return 0

    @property
    def rehearses(self) -> bool:
        """Whether fine-tuning adds the loss of `training/rehearsal.py`."""
        return False

    def vocabulary(self, tokens: Iterable[str] = ()) -> Vocabulary:
        """Returns a vocabulary of `tokens` with this model's tokenizer and text direction."""
        direction: Direction = "rtl" if self.direction == "rtl" else "ltr"
        bidi = bool(self.bidi) and self.tokenizer == "characters"
        rules = direction, bidi, self.normalize_labels, self.bidi == "by_line"
        return Vocabulary(tuple(tokens), self.tokenizer, *rules)

    def for_fine_tuning(self, keeps_dictionary: bool = True) -> dict[str, Any]:
        """Returns the keys that a run inherits from a base with this section."""
        keys = self.model_dump()
        # The new data may need a direction or a rotation that the base's data did not.
        keys["direction"] = "rtl" if self.direction == "rtl" else "auto"
        keys["image"]["rotate_tall"] = self.image.rotate_tall or "auto"
        return keys


class CtcConfig(RecognizerConfig):
    """The `model` section of a family whose network is a `CtcRecognizer`."""

    beam: Beam | Literal["auto"] = "auto"
    ngram: Annotated[int, Field(ge=0, le=10)] = 6
    ngram_weight: Annotated[float, Field(ge=0, le=10)] = 0.35

    @property
    def ngram_order(self) -> int:
        return self.ngram


class PretrainedConfig(RecognizerConfig):
    """A family whose network is converted from a published model, and is never trained anew.

    Attributes:
        PUBLISHED: The repositories that have a short name.
        FILES: What its repositories hold, to complete "X is not ..." in a message.
    """

    PUBLISHED: ClassVar[tuple[Repository, ...]] = ()
    FILES: ClassVar[str]

    image: ImageConfig = ImageConfig(sizes=LINES.sizes)
    # JSON that describes the network. It is long, so only checkpoints and exports store it.
    definition: str = Field(repr=False)
    # The share of the encoder's weights, from the input on, that is not trained.
    freeze_encoder: Annotated[float, Field(ge=0, le=1)] | bool = 0.0

    @classmethod
    @abstractmethod
    def locate(cls, place: Location) -> Location | None:
        """Returns the file or folder to `load`, or None if `place` is not of this family."""

    @classmethod
    @abstractmethod
    def load(cls, place: Location) -> "Checkpoint":
        """Converts what `locate` has found into a checkpoint in memory."""

    @classmethod
    @abstractmethod
    def load_repository(
        cls, repository: Repository, get: Callable[[str], Location | None]
    ) -> "Checkpoint | None":
        """Works like `load`. `get` returns a file by which to tell the family, if it is there."""

    def for_fine_tuning(self, keeps_dictionary: bool = True) -> dict[str, Any]:
        keys = super().for_fine_tuning(keeps_dictionary)
        del keys["freeze_encoder"]  # It says only how the base itself was trained.
        return keys

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if self.image.channels != 3 or self.image.normalize != "symmetric":
            raise ValueError("a pretrained model needs image.channels=3 and normalize=symmetric")
        return self
